"""Making a teacher of a timm name, a checkpoint, an export or a module."""

import copy
import os
from typing import Any

import torch
from torch import nn

from ensemble_plugins.core.sizes import Size, as_size, height_and_width, mean_side, scaled_to
from ensemble_plugins.io.downloads import explaining_download
from ensemble_plugins.io.formats import local_path
from ensemble_plugins.io.progress import say
from ensemble_plugins.teachers import READERS
from ensemble_plugins.teachers.teacher import Teacher
from ensemble_plugins.teachers.timm_sources import label_names, open_network, timm_source

Source = str | os.PathLike[str] | nn.Module | Teacher
LARGEST_SIDE = 224
"""A pretrained network's default is capped here: DINOv2's own 518 costs seven times as much."""


def module_teacher(network: Any, name: str = "", side: Size | None = None) -> Teacher:
    """Freeze ``network`` itself. A timm model says how its images are normalised and sized."""
    config, size = getattr(network, "pretrained_cfg", {}), height_and_width(side) if side else None
    if size is None and config.get("fixed_input_size"):
        built_for = getattr(getattr(network, "patch_embed", None), "img_size", None)
        size = tuple(built_for or config["input_size"][1:])
    name = name or config.get("architecture") or type(network).__name__
    return Teacher(network, config, size, name, label_names(config))


def _whole_patches(network: Any, most: Size) -> Size | None:
    """Return the size near ``most`` that a plain ViT can take, or None for any other network."""
    if not (hasattr(network, "num_prefix_tokens") and hasattr(network, "set_input_size")):
        return None
    step = network.patch_embed.patch_size[0]
    return as_size(*(step * -(-each // step) for each in height_and_width(most)))


def _capped(own: Size, most: Size) -> Size:
    return scaled_to(most, min(height_and_width(own)[1], mean_side(most)))


def _stored_by_timm(source: str, name: str, most: Size) -> Teacher:
    """One that names its classes keeps the size that it learnt them at."""
    network = open_network(source)
    config = network.pretrained_cfg
    own = config["input_size"][1:]
    side = None if config.get("label_names") else _capped(own, most)
    if side and (patched := _whole_patches(network, side)):
        network.set_input_size(img_size=height_and_width(side := patched))
    elif config.get("fixed_input_size"):
        side = None
    side = side or own
    return module_teacher(network, name, side)


def say_origin(role: str, name: str) -> None:
    import timm

    config = timm.get_pretrained_cfg(name)
    origin, licence = config.hf_hub_id or config.url, config.license or "not stated"
    say(f"{role} {name}: downloaded once from {origin}, licence {licence}", once=True)


def _pretrained(name: str, most: Size) -> Teacher:
    import timm

    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag
        config = None
    if config is None or not config.has_weights:
        raise ValueError(
            f"the teacher {name!r} is not a file, an export or a pretrained timm model: "
            "check the path, or see timm.list_models(pretrained=True)"
        )
    side, options = _capped(config.input_size[1:], most), dict[str, Any]()
    if config.fixed_input_size:
        with torch.device("meta"):
            options["img_size"] = _whole_patches(timm.create_model(name), side)
        side = options["img_size"] or config.input_size[1:]
    say_origin("teacher", name)
    with explaining_download(f"download the teacher {name}", "set teachers=None"):
        network = timm.create_model(name, pretrained=True, num_classes=0, **options)
    return module_teacher(network, name, side)


def load_teacher(
    source: Source, size: Size = LARGEST_SIDE, model: str | None = None, *, of_maps: bool = False
) -> Teacher:
    """Return a frozen teacher. A module is copied, and the random streams are left as they were.

    Args:
        source: a timm name, which may start with ``hf-hub:`` or ``local-dir:``, a checkpoint, the
            folder of an export or of timm's ``save_for_hf``, or a module.
        size: the largest size at which a timm name sees images. The others keep their own.
        model: the timm model that a bare state dict belongs to.
        of_maps: whether a trained detector will do.
    """
    if isinstance(source, Teacher):
        return source
    if isinstance(source, nn.Module):
        return module_teacher(copy.deepcopy(getattr(source, "module", source)))
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a teacher is a timm name, a path or a module, got {source!r}")
    with torch.random.fork_rng([]):
        if stored := timm_source(source):
            return _stored_by_timm(stored, str(source), size)
        if not (path := local_path(source)).exists():
            return _pretrained(str(source), size)
        # Only the job that wrote a file can rebuild its model, so this needs the `cli` extra.
        teacher = READERS[-1](path, model)
    if teacher.gives_maps and not of_maps:
        raise ValueError(f"{path} gives no vectors, so it cannot teach here")
    return teacher
