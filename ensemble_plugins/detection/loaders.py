"""Two ways for mmengine to find weights, registered through its own hook for that."""

from pathlib import Path
from typing import Any

from mmengine.runner import CheckpointLoader

from ensemble_plugins.engine.checkpoint import Checkpoint


@CheckpointLoader.register_scheme(prefixes="timm://")
def load_from_timm(filename: str, map_location: object = None) -> dict[str, Any]:
    """Load ``timm://resnet18.a1_in1k``. mmdet's ResNet names its weights as timm's does."""
    import timm

    name = filename.removeprefix("timm://")
    if not timm.is_model(name):
        raise ValueError(f"unknown timm model {name!r}: see timm.list_models(pretrained=True)")
    return timm.create_model(name, pretrained=True, num_classes=0).state_dict()


@CheckpointLoader.register_scheme(prefixes="", force=True)
def load_from_disk(filename: str, map_location: object = None) -> dict[str, Any]:
    """Load a file. mmengine's own loader cannot open its own checkpoints on torch 2.6 or later."""
    return Checkpoint.read(Path(filename).expanduser()).content
