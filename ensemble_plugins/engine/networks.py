"""Creating a timm network from a config."""

import difflib
from typing import Any

import timm
import torch

# Keywords with which timm would read a file or a URL that a checkpoint names.
_SOURCES = {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir"}
# The entries of a pretrained config that say how an image becomes the network's input.
_PREPROCESSING = ("input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode")


def create_network(
    name: str, pretrained: bool, *, image_size: int | None = None, **kwargs: Any
) -> Any:
    """Return ``timm.create_model(name)`` in channels-last, with errors that say what to do.

    A network that is built for one size of image, such as a ViT, is built for ``image_size``.
    """
    if not timm.is_model(name):
        hints = ", ".join(difflib.get_close_matches(name, timm.list_models()))
        raise ValueError(f"unknown timm model {name!r}: try {hints or 'timm.list_models()'}")
    try:
        stock = timm.get_pretrained_cfg(name)
        if image_size is not None and stock and stock.fixed_input_size:
            kwargs.setdefault("img_size", image_size)
        network = timm.create_model(name, pretrained=pretrained, **kwargs)
    except (OSError, RuntimeError) as error:
        if not pretrained:
            raise
        reason = str(error).strip().splitlines()[0]
        raise ValueError(
            f"cannot get pretrained weights for {name} ({reason}): "
            "check the name and the network, or set model.pretrained=False"
        ) from error
    return network.to(memory_format=torch.channels_last)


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
