"""From a trained checkpoint to the stock detector that is deployed."""

import copy
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from mmcv.transforms import Compose
from mmdet.registry import MODELS, TASK_UTILS, TRANSFORMS
from mmdet.utils import register_all_modules
from mmengine import Config, DefaultScope
from mmengine.dataset import pseudo_collate
from mmengine.structures import InstanceData
from torch import Tensor

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint, without
from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.app.jobs.detection.families import check_family
from ensemble_plugins.detection.data import as_float32, naming_shape, with_image
from ensemble_plugins.detection.heads import STOCK_HEADS
from ensemble_plugins.detection.teaching import TRAINING_ONLY, kind_of, student_of

VISUALIZER = {
    "type": "DetLocalVisualizer",
    "vis_backends": [{"type": "LocalVisBackend"}],
}
META_KEYS = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")
# What mmdet finds by name outside its registries: mmcv.ops, FPG's and Cascade RPN's steps.
_LOOKED_UP = (
    *("nms", "soft_nms", "RoIAlign", "RoIPool", "SimpleRoIAlign", "DeformRoIPoolPack"),
    *(
        "ModulatedDeformRoIPoolPack",
        "conv",
        "interpolation_conv",
        "last_conv",
        "dilation",
        "offset",
    ),
)


def check_types(config: Any, checkpoint: Checkpoint) -> None:
    """Refuse a ``type`` that is not registered: mmengine would import it, and mmcv evaluate it."""
    register_all_modules(init_default_scope=False)
    known = set(_LOOKED_UP)
    for registry in (MODELS, TASK_UTILS, TRANSFORMS):
        known |= {*registry.module_dict, *registry.root.module_dict}
    for node in nested_dicts(config):
        name = str(node.get("type", "nms"))
        if name.removeprefix("mmdet.") not in known or node.pop("_scope_", "mmdet") != "mmdet":
            raise ValueError(
                f"{checkpoint.path} names the component {name!r}, which is not mmdet's. Code is "
                "never imported for a checkpoint: import yours, then call ensemble_plugins.cli.main"
            )


def model_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the config of the trained student, which opens no other file when it is built."""
    model = copy.deepcopy(student_of(checkpoint.config["model"]))
    for node in nested_dicts(model):
        node.pop("init_cfg", None)  # the weights come from the checkpoint
        if str(node.get("type")).endswith("TimmBackbone") and node.get("model_kwargs"):
            from ensemble_plugins.app.engine.runner.networks import without_sources  # imports timm

            node["model_kwargs"] = without_sources(node)["model_kwargs"]
        node.pop("pretrained", None)
    check_family(model)  # two of which would run the config file that the checkpoint names
    check_types(model, checkpoint)
    return model


def stock_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return a config for inference that names nothing of this package."""
    model = model_config(checkpoint)
    for node in nested_dicts(model):
        if stock := STOCK_HEADS.get(kind_of(node)):
            node["type"] = stock
            node.pop("grid", None)
        if kind_of(node) == "GridDetector":
            node["type"] = "SingleStageDetector"
            model.pop("parts", None)  # beside `tiles`, if the detector has them
            node.pop("parts", None)
        if steps := node.get("batch_augments"):
            node["batch_augments"] = [s for s in steps if kind_of(s) != "BatchOccluders"] or None
    loader = copy.deepcopy(checkpoint.config.get("test_dataloader"))
    steps = next((node["pipeline"] for node in nested_dicts(loader) if "pipeline" in node), None)
    if steps is None:
        raise ValueError(f"{checkpoint.path} has no test pipeline: train with a test_dataloader")
    middle = [step for step in steps[1:-1] if not step["type"].endswith("LoadAnnotations")]
    own = set(steps[-1].get("meta_keys", ())) - {*META_KEYS, "ellipses", "instances"}
    pack = {"type": "PackDetInputs", "meta_keys": (*META_KEYS, *sorted(own))}  # CenterNet's border
    loading = {"type": "LoadImageFromFile"} | {k: True for k in ["to_float32"] if steps[0].get(k)}
    pipeline = [loading, *middle, pack]
    check_types(pipeline, checkpoint)
    dataset: dict[str, Any] = {"type": "CocoDataset", "metainfo": {"classes": checkpoint.classes}}
    dataset |= {"ann_file": "", "data_prefix": {"img": ""}, "test_mode": True, "pipeline": pipeline}
    return {
        "default_scope": "mmdet",
        "model": model,
        "test_dataloader": {
            "batch_size": 1,
            "sampler": {"type": "DefaultSampler", "shuffle": False},
            "dataset": dataset,
        },
        "test_evaluator": {"type": "CocoMetric", "metric": "bbox"},
        "test_cfg": {"type": "TestLoop"},
        "visualizer": VISUALIZER,
    }


def _student_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    return without(checkpoint.state_dict, lambda key: key.startswith(TRAINING_ONLY))


def stock_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    weights = _student_weights(checkpoint)
    return without(weights, lambda key: "head.grid." in key or key.startswith("parts."))


def in_mmdet() -> AbstractContextManager[None]:
    """Look components up among mmdet's, and then give the process its own scope back."""
    return DefaultScope.overwrite_default_scope("mmdet")


def _detector(model: dict[str, Any], checkpoint: Checkpoint, weights: dict[str, Tensor]) -> Any:
    with in_mmdet():
        detector = MODELS.build(Config({"model": model}).model)
    checkpoint.load_into(detector, weights)
    return detector.eval()


def stock_detector(checkpoint: Checkpoint) -> Any:
    return _detector(stock_config(checkpoint)["model"], checkpoint, stock_weights(checkpoint))


def trained_detector(checkpoint: Checkpoint) -> Any:
    """Return the detector as it was trained, grid head and all, but without teachers."""
    return _detector(model_config(checkpoint), checkpoint, _student_weights(checkpoint))


def image_steps(checkpoint: Checkpoint) -> Compose:
    """Return the test pipeline from after the image is loaded."""
    loading, *steps = stock_config(checkpoint)["test_dataloader"]["dataset"]["pipeline"]
    with in_mmdet():
        return Compose([as_float32, *steps] if loading.get("to_float32") else steps)


@torch.no_grad()
def detect(detector: Any, steps: Compose, rgb: np.ndarray) -> InstanceData:
    """Return the detections in one upright ``(height, width, 3)`` image."""
    with naming_shape("the image", rgb.shape[1], rgb.shape[0]):
        packed = steps(with_image({"img_path": None, "img_id": 0}, rgb))
    return detector.test_step(pseudo_collate([packed]))[0].pred_instances
