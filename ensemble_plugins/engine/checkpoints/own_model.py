"""The state dict of a user's own training loop, read as the timm model that the user names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from timm.data import resolve_data_config
from torch import Tensor

from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.engine.runner.networks import create_network, without_sources
from ensemble_plugins.io.formats import all_tensors, below, network_prefix, only_trains, weights_of
from ensemble_plugins.io.weights import read_weights

_PREPROCESSING = ("img_size", "input_size", "mean", "std", "crop_pct", "crop_mode", "interpolation")
_OF_THE_TRUNK = ("depths", "pooling")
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


def _weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the weights, with the embedder that was saved beside them or in a file of its own."""
    path, content = checkpoint.path, checkpoint.content
    weights = weights_of(content)
    if isinstance(content.get("embedder"), dict):
        return weights | all_tensors(content["embedder"], "embedder.")
    partner = path.with_name("embedder" + path.name.removeprefix("trunk"))
    if path.name.startswith("trunk") and partner.is_file():  # as PML's trainers save them
        return weights | all_tensors(weights_of(read_weights(partner)), "embedder.")
    return weights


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
    classifier: str
    """What the timm network calls its last layer."""
    notes: dict[str, Any]
    """A trunk's ``depths`` and ``pooling``, and why an ensemble does not fold, where known."""

    @classmethod
    def read(cls, checkpoint: Checkpoint, name: str, options: Mapping[str, Any]) -> "OwnModel":
        """``options`` holds the preprocessing, a trunk's settings, and keywords for timm."""
        name, weights = name.removeprefix(_WRAPPED), _weights(checkpoint)
        given = {key: options[key] for key in _PREPROCESSING if key in options}
        notes = _notes(checkpoint.content) | {k: options[k] for k in _OF_THE_TRUNK if k in options}
        kwargs = {k: v for k, v in options.items() if k not in (*_PREPROCESSING, *_OF_THE_TRUNK)}
        kwargs = without_sources({"model_kwargs": kwargs})["model_kwargs"]
        size = tuple(given["input_size"][1:]) if "input_size" in given else given.get("img_size")
        try:
            with torch.random.fork_rng(devices=[]):
                network = create_network(name, False, image_size=size, **kwargs)
        except TypeError as error:
            raise ValueError(f"{name} does not take these --model-kwargs: {error}") from error
        stock, names = network.pretrained_cfg, network.state_dict().keys()
        prefix = network_prefix(weights, names)
        inside, layers = below(weights, prefix), {key.partition(".")[0] for key in names}
        if 2 * len(names & inside.keys()) < len(names):
            raise ValueError(
                f"{checkpoint.path} is not a {name}, since it has {len(names & inside.keys())} of "
                f"that model's {len(names)} tensors: give --model the timm name that you trained"
            )
        own = {key: value for key, value in inside.items() if key.partition(".")[0] in layers}
        classifier, stem = _names(stock["classifier"])[0], _names(stock["first_conv"])
        kwargs["num_classes"] = len(own.get(f"{classifier}.weight", ()))
        if stem and (first := own.get(f"{stem[0]}.weight")) is not None and first.ndim == 4:
            channels = first.shape[1] * 3 // network.get_parameter(f"{stem[0]}.weight").shape[1]
            given["in_chans"] = kwargs.setdefault("in_chans", channels)
        if isinstance(size, list | tuple):  # timm's own img_size is one side
            given.setdefault("input_size", (given.get("in_chans", 3), *size))
        data_config = resolve_data_config(given, model=network)
        if len(data_config["mean"]) != data_config["input_size"][0]:
            raise ValueError(
                f"{checkpoint.path} takes {data_config['input_size'][0]} channels: "
                "give their mean and std, as in --model-kwargs mean=[0.5] std=[0.25]"
            )
        # Further copies of the network, such as its moving average, are not layers after it.
        anchor = next(key for key in names if key in own)
        copies = [key.removesuffix(anchor) for key in weights if f".{key}".endswith(f".{anchor}")]
        taken = {start + key for start in copies if not only_trains(start) for key in own}
        others = {key: value for key, value in weights.items() if key not in taken}
        if f".{prefix}".endswith(
            ".0."
        ):  # in an nn.Sequential, the next layer is the first after it
            after = f"{prefix[:-2]}1."
            others = {re.sub(f"^{re.escape(after)}", "next.", k): v for k, v in others.items()}
        return cls(checkpoint.path, name, kwargs, data_config, own, others, classifier, notes)

    def layers_after(self) -> dict[str, Tensor]:
        """Return the trained weights outside the network, apart from those of its losses."""
        kinds = "weight", "bias", "member_sizes"
        return {k: v for k, v in self.others.items() if k.endswith(kinds) and not only_trains(k)}

    def linear_after(self) -> dict[str, Tensor]:
        """Return the ``weight`` and ``bias`` of a linear layer after the network, if it has one.

        A state dict does not say what lies between its layers, so anything deeper is refused.
        """
        layer: dict[str, Tensor] = {}
        for key, value in (after := self.layers_after()).items():
            *place, kind = key.split(".")
            follows_another = any(part.isdecimal() and part != "0" for part in place)
            is_linear = value.ndim == {"weight": 2, "bias": 1}.get(kind)
            if follows_another or not is_linear or not layer.setdefault(kind, value).equal(value):
                raise ValueError(
                    f"{self.path} has layers after its {self.name} that cannot be rebuilt "
                    f"({', '.join(sorted(after)[:4])}): only one linear layer or a BIEREmbedder can"
                )
        return layer

    @property
    def job(self) -> str:
        """What the model looks like: a classifier, or else an embedder."""
        after = self.layers_after()
        if not after:
            return "classification" if self.kwargs["num_classes"] else "retrieval"
        named_so = all(_CLASSIFIERS & set(key.split(".")) for key in after)
        is_bier = any(key.endswith("member_sizes") for key in after)
        return "classification" if named_so and not is_bier else "retrieval"
