"""The state dict of a user's own training loop, read as the timm model that the user names."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from timm.data import resolve_data_config
from torch import Tensor

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.runner.networks import create_network, without_sources
from ensemble_plugins.core.checks import check_count
from ensemble_plugins.core.sizes import LARGEST, check_crop_share
from ensemble_plugins.io.formats import all_tensors, network_prefix, weights_of
from ensemble_plugins.io.weight_names import (
    below,
    has_word,
    is_averaged,
    is_gem_power,
    is_in_proxies,
    is_proxy,
    only_trains,
    splittings,
)
from ensemble_plugins.io.weights import read_weights

_PREPROCESSING = ("img_size", "input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")
_OF_THE_TRUNK = ("depths", "pooling", "dropped_blocks")
_NOT_FOR_TIMM = (*_PREPROCESSING, *_OF_THE_TRUNK, "ignore")
_CLASSIFIERS = {"classifier", "fc", "head"}
_WRAPPED = "ensemble_"


def _names(entry: str | Sequence[str] | None) -> list[str]:
    return [entry] if isinstance(entry, str) else list(entry or ())


def _notes(content: dict[str, Any]) -> dict[str, Any]:
    """Return what this package's modules wrote into a state dict's metadata about themselves."""
    notes: dict[str, Any] = {}
    for value in content.values():
        notes |= _notes(value) if isinstance(value, dict) else {}
    for entry in getattr(content, "_metadata", {}).values():
        notes |= entry.get("ensemble_plugins", {})
    return notes


def _weights(checkpoint: Checkpoint, ignored: Sequence[str]) -> dict[str, Tensor]:
    """Return the weights, with the embedder that PML's trainers save in a file of its own."""
    path, weights = checkpoint.path, weights_of(checkpoint.content)
    partner = path.with_name("embedder" + path.name.removeprefix("trunk"))
    if path.name.startswith("trunk") and partner.is_file() and not below(weights, "embedder."):
        weights |= all_tensors(weights_of(read_weights(partner)), "embedder.")
    starts = tuple(f"{name}." for name in ignored)
    return {key: value for key, value in weights.items() if not f"{key}.".startswith(starts)}


def _networks_own(
    inside: dict[str, Tensor], names: Collection[str], last: str
) -> dict[str, Tensor]:
    """Return the tensors of the network's layers, without a pooling or a head that replaces one."""
    layers = {name.partition(".")[0] for name in names}
    head = re.compile(rf"{re.escape(last)}\..*|{last.partition('.')[0]}(\.\d+)*\.(weight|bias)")
    stock = {*names, f"{last}.weight", f"{last}.bias"}
    return {
        key: value
        for key, value in inside.items()
        if key.partition(".")[0] in layers
        and (key in stock or not (is_gem_power(key) or head.fullmatch(key)))
    }


def _outside(weights: dict[str, Tensor], own: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return all but the network, its other names, and the live weights that it is the mean of."""
    anchor = max(own, key=len)
    starts = [key.removesuffix(anchor) for key in weights if f".{key}".endswith(f".{anchor}")]
    taken = {prefix + key for key in own} | {
        start + key
        for start in starts
        for key, value in own.items()
        if start + key in weights and (is_averaged(prefix) or weights[start + key].equal(value))
    }
    return {key: value for key, value in weights.items() if key not in taken}


def _take_normalisation(others: dict[str, Tensor], given: dict[str, Any], channels: int) -> None:
    """Move the ``mean`` and ``std`` of a module that normalises its input into ``given``."""
    found = [
        [
            k
            for k, v in others.items()
            if re.search(rf"(^|[._]){kind}$", k) and v.numel() == channels
        ]
        for kind in ("mean", "std")
    ]
    if [*map(len, found)] != [1, 1]:
        return
    white = 255 if others[found[1][0]].max() > 1 else 1
    for kind, (key,) in zip(("mean", "std"), found, strict=True):
        values = others[key].flatten().double() / white
        stated = given.setdefault(kind, [round(value, 6) for value in values.tolist()])
        if torch.allclose(values, values.new_tensor(stated), atol=1e-3):
            del others[key]


@dataclass
class OwnModel:
    path: Path
    name: str
    kwargs: dict[str, Any]
    """The keywords of ``timm.create_model``, with the numbers of classes and channels."""
    data_config: dict[str, Any]
    """The preprocessing, in timm's terms."""
    weights: dict[str, Tensor]
    """The timm network's own."""
    others: dict[str, Tensor]
    """Whatever else the file holds, under its full name."""
    prefix: str
    """What precedes the network's names in the file."""
    classifier: str
    """What the timm network calls its last layer."""
    notes: dict[str, Any]
    """A trunk's settings, and why an ensemble does not fold, where known."""

    @classmethod
    def read(cls, checkpoint: Checkpoint, name: str, options: Mapping[str, Any]) -> "OwnModel":
        """``options`` holds the preprocessing, a trunk's settings, and keywords for timm."""
        name = name.removeprefix(_WRAPPED)
        weights = _weights(checkpoint, _names(options.get("ignore")))
        given = {key: options[key] for key in _PREPROCESSING if key in options}
        notes = _notes(checkpoint.content) | {k: options[k] for k in _OF_THE_TRUNK if k in options}
        kwargs = {k: v for k, v in options.items() if k not in _NOT_FOR_TIMM}
        kwargs = without_sources({"model_kwargs": kwargs})["model_kwargs"]
        check_count("in_chans", kwargs.get("in_chans", 3), LARGEST)
        size = tuple(given["input_size"][1:]) if "input_size" in given else given.get("img_size")
        try:
            with torch.random.fork_rng(devices=[]):
                network = create_network(name, False, image_size=size, **kwargs)
        except TypeError as error:
            raise ValueError(f"{name} does not take these --model-kwargs: {error}") from error
        stock, names = network.pretrained_cfg, network.state_dict().keys()
        prefix = network_prefix(weights, names)
        inside = below(weights, prefix)
        if 2 * len(names & inside.keys()) < len(names):
            raise ValueError(
                f"{checkpoint.path} is not a {name}, since it has {len(names & inside.keys())} of "
                f"that model's {len(names)} tensors: give --model the timm name that you trained"
            )
        classifier, stem = _names(stock["classifier"])[0], _names(stock["first_conv"])
        own = _networks_own(inside, names, classifier)
        others = _outside(weights, own, prefix)
        kwargs["num_classes"] = len(own.get(f"{classifier}.weight", ()))
        if stem and (first := own.get(f"{stem[0]}.weight")) is not None and first.ndim == 4:
            channels = first.shape[1] * 3 // network.get_parameter(f"{stem[0]}.weight").shape[1]
            given["in_chans"] = kwargs.setdefault("in_chans", channels)
        if isinstance(size, list | tuple):  # timm's own img_size is one side
            given.setdefault("input_size", (given.get("in_chans", 3), *size))
        _take_normalisation(others, given, given.get("in_chans", 3))
        data_config = resolve_data_config(given, model=network)
        check_crop_share("crop_pct", data_config["crop_pct"])
        if len(data_config["mean"]) != data_config["input_size"][0]:
            raise ValueError(
                f"{checkpoint.path} takes {data_config['input_size'][0]} channels: "
                "give their mean and std, as in --model-kwargs mean=[0.5] std=[0.25]"
            )
        facts = prefix, classifier, notes
        return cls(checkpoint.path, name, kwargs, data_config, own, others, *facts)

    def _local(self, key: str) -> str:
        """Return a name without the modules that hold the network too, whatever they are called."""
        return next(rest for start, rest in splittings(key)[::-1] if self.prefix.startswith(start))

    def after(self) -> dict[str, Tensor]:
        """Return the tensors outside the network that are not known to leave its output alone."""
        return {
            key: value
            for key, value in self.others.items()
            if not only_trains(self._local(key))
            and not (is_proxy(self._local(key)) and not self._has_bias(key))
            and (value.numel() > 1 or value.is_floating_point() or key.endswith("member_sizes"))
        }

    def _has_bias(self, key: str) -> bool:
        """A layer with a bias is no margin loss, whose vectors are compared by their angle."""
        return re.sub(r"[^.]*$", "bias", key, count=1) in self.others

    def refuse(self, names: Collection[str], reason: str) -> NoReturn:
        shown = ", ".join(sorted(names)[:6]) + (", ..." if len(names) > 6 else "")
        raise ValueError(
            f"{self.path} has weights beside its {self.name} that cannot be rebuilt ({shown}): "
            f"{reason}. If they do not change the model's output, name them in "
            "--model-kwargs ignore=[NAME,...]"
        )

    def linear_in(self, after: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the ``weight`` and ``bias`` of the one linear layer that ``after`` is, if any.

        A state dict does not say what lies between its layers, so anything deeper is refused.
        """
        layer: dict[str, Tensor] = {}
        for key, value in after.items():
            kind = key.rpartition(".")[2]
            is_linear = value.ndim == {"weight": 2, "bias": 1}.get(kind)
            is_linear &= key.removesuffix(kind) + "weight" in after
            is_linear &= not is_in_proxies(self._local(key)) or self._has_bias(key)
            if not is_linear or not layer.setdefault(kind, value).equal(value):
                self.refuse(
                    after, "only one linear layer, or an embedder's GeM or BIEREmbedder can"
                )
        return layer

    def follows_another(self, key: str) -> bool:
        """Whether an ``nn.Sequential`` has a layer between the network and this one."""
        places = self._local(key).split(".")[:-1]
        is_next = places[:1] == ["1"] and self.prefix.split(".")[-2:] == ["0", ""]
        return any(place.isdecimal() and place != "0" for place in places[is_next:])

    @property
    def job(self) -> str:
        """What the model looks like: a classifier, or else an embedder."""
        layers = {k: v for k, v in self.after().items() if k.endswith(("weight", "member_sizes"))}
        outputs = len(next(iter(layers.values()), ())) or self.kwargs["num_classes"]
        embedded = {  # the widths of the vectors that margin losses take
            value.shape[not has_word(key.rpartition(".")[2], "w|kernel")]
            for key, value in self.others.items()
            if is_proxy(self._local(key)) and value.ndim == 2 and key not in layers
        }
        named = _CLASSIFIERS | {self.classifier}
        is_named = all(named & set(key.split(".")) and key.endswith("weight") for key in layers)
        return "classification" if outputs and is_named and outputs not in embedded else "retrieval"
