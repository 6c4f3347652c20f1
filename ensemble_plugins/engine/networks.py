"""Creating a timm network from a config."""

import difflib
from typing import Any

import timm
import torch

# Keywords with which timm would read a file or a URL that a checkpoint names.
_SOURCES = {"checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay", "cache_dir"}


def create_network(name: str, pretrained: bool, **kwargs: Any) -> Any:
    """Return ``timm.create_model(name)`` in channels-last, with errors that say what to do."""
    if not timm.is_model(name):
        hints = ", ".join(difflib.get_close_matches(name, timm.list_models()))
        raise ValueError(f"unknown timm model {name!r}: try {hints or 'timm.list_models()'}")
    try:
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
    """Return a model's config for use with trained weights, so that nothing is downloaded."""
    kwargs = {k: v for k, v in (model.get("model_kwargs") or {}).items() if k not in _SOURCES}
    return {**model, "pretrained": False, "model_kwargs": kwargs}
