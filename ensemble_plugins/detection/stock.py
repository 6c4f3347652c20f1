"""From a trained checkpoint to the stock detector that is deployed."""

import copy
import shutil
from pathlib import Path
from pprint import pformat
from typing import Any

from mmdet.registry import MODELS, TASK_UTILS, TRANSFORMS
from mmdet.utils import register_all_modules
from mmengine import Config
from torch import Tensor

from ensemble_plugins.detection import backbone
from ensemble_plugins.detection.heads import STOCK_HEADS
from ensemble_plugins.engine.checkpoint import FORMAT_VERSION, Checkpoint
from ensemble_plugins.engine.config import nested_dicts
from ensemble_plugins.io.weights import write_weights

VISUALIZER = {
    "type": "DetLocalVisualizer",
    "vis_backends": [{"type": "LocalVisBackend"}],
}
_PACK = {
    "type": "PackDetInputs",
    "meta_keys": ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor"),
}


def _check_types(config: Any, checkpoint: Checkpoint) -> None:
    """Refuse a ``type`` that is not registered: mmengine would import it, and mmcv evaluate it."""
    register_all_modules()
    known = {"nms", "soft_nms"}
    for registry in (MODELS, TASK_UTILS, TRANSFORMS):
        known |= {*registry.module_dict, *registry.root.module_dict}
    for node in nested_dicts(config):
        name = str(node.get("type", "nms"))
        if name.removeprefix("mmdet.") not in known or node.pop("_scope_", "mmdet") != "mmdet":
            raise ValueError(
                f"{checkpoint.path} names the component {name!r}, which is not mmdet's. Code is "
                "never imported for a checkpoint: import yours, then call ensemble_plugins.cli.main"
            )


def _model_config(checkpoint: Checkpoint) -> dict[str, Any]:
    model = copy.deepcopy(checkpoint.config["model"])
    for node in nested_dicts(model):
        node.pop("init_cfg", None)  # the weights come from the checkpoint
        node.pop("pretrained", None)
    _check_types(model, checkpoint)
    return model


def stock_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return a config for inference that names nothing of this package."""
    model = _model_config(checkpoint)
    for node in nested_dicts(model):
        if stock := STOCK_HEADS.get(str(node.get("type")).removeprefix("mmdet.")):
            node["type"] = stock
            node.pop("grid", None)
    loader = copy.deepcopy(checkpoint.config.get("test_dataloader"))
    steps = next((node["pipeline"] for node in nested_dicts(loader) if "pipeline" in node), None)
    if steps is None:
        raise ValueError(f"{checkpoint.path} has no test pipeline: train with a test_dataloader")
    middle = [step for step in steps[1:-1] if not step["type"].endswith("LoadAnnotations")]
    pipeline = [{"type": "LoadImageFromFile"}, *middle, dict(_PACK)]
    _check_types(pipeline, checkpoint)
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


def with_own_backbone(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Copy the timm backbone into an export that uses it, and have the config import the copy."""
    if not any(str(node.get("type")).endswith("TimmBackbone") for node in nested_dicts(config)):
        return config
    shutil.copyfile(backbone.__file__, folder / "timm_backbone.py")
    return {"custom_imports": {"imports": ["timm_backbone"]}, **config}


def write_export(
    folder: Path, config: dict[str, Any], classes: list[str], weights: dict[str, Tensor]
) -> Checkpoint:
    """Write ``config.py`` and ``model.pth``, and read the latter back."""
    text = "".join(f"{key} = {pformat(value, sort_dicts=False)}\n" for key, value in config.items())
    (folder / "config.py").write_text(text, encoding="utf-8")
    meta = {"cfg": text, "dataset_meta": {"classes": classes}, "format_version": FORMAT_VERSION}
    write_weights(folder / "model.pth", {"meta": meta, "state_dict": weights})
    return Checkpoint.read(folder / "model.pth")


def stock_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    weights = copy.copy(checkpoint.state_dict)  # keeps the layers' version numbers
    for key in [key for key in weights if "head.grid." in key]:
        del weights[key]
    return weights


def stock_detector(checkpoint: Checkpoint) -> Any:
    detector = MODELS.build(Config(stock_config(checkpoint)).model)
    checkpoint.load_into(detector, stock_weights(checkpoint))
    return detector.eval()


def trained_detector(checkpoint: Checkpoint) -> Any:
    """Return the detector as it was trained, grid head and all."""
    detector = MODELS.build(Config({"model": _model_config(checkpoint)}).model)
    checkpoint.load_into(detector)
    return detector.eval()
