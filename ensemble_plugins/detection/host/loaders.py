"""Two more schemes for mmengine to find weights by. Those that it has stay as they are."""

from typing import Any

from mmengine.runner import CheckpointLoader

from ensemble_plugins.mmengine_patches.mmengine_loader import load_with_second_try, local_loader

# Schemes are tried in falling order of their text, so the bracket puts this one after the others.
_RUNNER_NAMES = r"(?!\w+://).*(epoch|iter)_\d+\.pth$"


@CheckpointLoader.register_scheme(prefixes="timm://")
def load_from_timm(filename: str, map_location: object = None) -> dict[str, Any]:
    """Load ``timm://resnet18.a1_in1k``. mmdet's ResNet names its weights as timm's does."""
    import timm

    name = filename.removeprefix("timm://")
    if not timm.is_model(name):
        raise ValueError(f"unknown timm model {name!r}: see timm.list_models(pretrained=True)")
    return timm.create_model(name, pretrained=True, num_classes=0).state_dict()


@CheckpointLoader.register_scheme(prefixes=_RUNNER_NAMES)
def load_from_runner(filename: str, map_location: object = None) -> Any:
    """Load ``epoch_12.pth`` as any local file is, with a second try if torch refuses it."""
    return load_with_second_try(local_loader(), filename, map_location)
