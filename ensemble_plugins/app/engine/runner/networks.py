"""Creating a timm network from a config."""

import difflib
from contextlib import nullcontext
from typing import Any

import timm
from timm.models import get_deprecated_models
from torch import Tensor

from ensemble_plugins.app.engine.checkpoints import load_from
from ensemble_plugins.core.memory_format import channels_last
from ensemble_plugins.core.sizes import Size, as_size, check_size, height_and_width
from ensemble_plugins.io.downloads import explaining_download
from ensemble_plugins.io.weight_names import below, only_trains

# Keywords with which timm would read a file or a URL that a checkpoint names.
_SOURCES = {
    "checkpoint_path",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
    "cache_dir",
    load_from.KEYWORD,
}
# The entries of a pretrained config that say how an image becomes the network's input.
_PREPROCESSING = ("input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode")


def _names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def classifier_names(name: str) -> tuple[str, ...]:
    """Return the names of a timm model's last layers, without building it."""
    return _names(getattr(_stock_config(name), "classifier", None))


def fixed_size(name: str, kwargs: dict[str, Any]) -> int | None:
    """Return a timm model's default side, if it takes only the size that it was built for."""
    stock, resizes = _stock_config(name), kwargs.get("dynamic_img_size") or kwargs.get("use_naflex")
    return stock.input_size[-1] if stock and stock.fixed_input_size and not resizes else None


def _stock_config(name: str) -> Any:
    if not timm.is_model(name):
        hints = ", ".join(difflib.get_close_matches(name, timm.list_models()))
        raise ValueError(f"unknown timm model {name!r}: try {hints or 'timm.list_models()'}")
    try:
        return timm.get_pretrained_cfg(get_deprecated_models().get(name, name))
    except RuntimeError as error:  # an unknown tag
        known = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*"))
        raise ValueError(f"unknown timm model {name!r}: try {known or 'no tag'}") from error


def _prefix_of(weights: dict[str, Tensor], name: str) -> str:
    """Return what precedes the network's own names, where it was saved in a larger model."""
    stems = [f".{stem}.weight" for stem in _names(getattr(_stock_config(name), "first_conv", None))]
    found = [
        f".{k}".removesuffix(stem) for k in weights for stem in stems if f".{k}".endswith(stem)
    ]
    nearest = min(found, key=lambda start: (only_trains(start), len(start)), default="")
    return f"{nearest}."[1:]


def _started_from(source: str, name: str, kwargs: dict[str, Any]) -> Any:
    """Load a user's weights as timm loads pretrained ones, fitted to the size and the channels."""
    stored = load_from.read_start(source)
    weights = below(stored, prefix := _prefix_of(stored, name))
    # With another number of classes timm leaves the classifier out, and tolerates what is missing.
    overlay = {"state_dict": dict(weights), "num_classes": -1, "custom_load": False}
    overlay = {**(kwargs.pop("pretrained_cfg_overlay", None) or {}), **overlay}
    try:
        network = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **kwargs)
    except (KeyError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[-1].strip()[:200]
        raise ValueError(f"{source} does not fit {name} ({reason}): check model.name") from error
    network.pretrained_cfg.pop("state_dict", None)
    network.pretrained_cfg["num_classes"] = network.num_classes
    wanted = network.state_dict()
    last = {key for key in wanted if key.rpartition(".")[0] in classifier_names(name)}
    kept = last & load_from.matching(weights, wanted)
    used = (wanted.keys() & weights.keys()) - last | kept
    outside = [key for key in stored if not key.startswith(prefix) and not only_trains(key)]
    load_from.report_loaded(source, weights, wanted, used, outside)
    network.load_state_dict({key: weights[key] for key in kept}, strict=False)
    network.has_loaded_classifier = bool(kept)
    return network


def create_network(
    name: str, pretrained: bool, *, image_size: Size | None = None, **kwargs: Any
) -> Any:
    """Return ``timm.create_model(name)`` in channels-last, with errors that say what to do.

    A network that is built for one size of image, such as a ViT, is built for ``image_size``.
    The keyword ``start_from`` names a file whose weights take the place of the pretrained ones.
    """
    for size in image_size, kwargs.get("img_size"):
        if size is not None:
            check_size("the image size (img_size)", size)
    if fixed_size(name, kwargs) and image_size is not None:
        kwargs.setdefault("img_size", as_size(*height_and_width(image_size)))
    if (source := kwargs.pop(load_from.KEYWORD, None)) and pretrained:
        return channels_last(_started_from(source, name, kwargs))
    fetching = explaining_download(
        f"get pretrained weights for {name}", "set model.pretrained=False"
    )
    with fetching if pretrained else nullcontext():
        return channels_last(timm.create_model(name, pretrained=pretrained, **kwargs))


def without_sources(model: dict[str, Any]) -> dict[str, Any]:
    """Return a model's config for use with trained weights, so that nothing is downloaded.

    What a ``pretrained_cfg`` or its overlay says of the preprocessing is kept.
    """
    given = model.get("model_kwargs") or {}
    kwargs = {key: value for key, value in given.items() if key not in _SOURCES}
    model = {**model, "pretrained": False, "model_kwargs": kwargs}
    base = given.get("pretrained_cfg") or {}
    if isinstance(base, str):  # a tag, which names a config in timm's registry
        kwargs["pretrained_cfg"], base = base, {}
    stated = {**base, **(given.get("pretrained_cfg_overlay") or {})}
    if overlay := {key: stated[key] for key in _PREPROCESSING if key in stated}:
        kwargs["pretrained_cfg_overlay"] = overlay
    return model
