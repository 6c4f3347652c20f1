"""Detection, as the engine sees it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from mmcv.transforms import Compose
from mmengine import Config
from torch import Tensor, nn

from ensemble_plugins.detection import stock
from ensemble_plugins.detection.acf import export as acf
from ensemble_plugins.detection.dataset import with_our_loader
from ensemble_plugins.detection.demo import write_demo_data
from ensemble_plugins.detection.sizes import fill_sizes
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.export import largest_difference
from ensemble_plugins.engine.report import new_plot
from ensemble_plugins.io.progress import track

__all__ = ["METRIC", "configure", "deployed", "export", "pictures", "predict", "write_demo_data"]

METRIC = "coco/bbox_mAP"


def configure(config: Config, trained: Checkpoint | None) -> None:
    # The checkpoint carries the config, and mmdet's tools import what it names.
    config.setdefault("custom_imports", {"imports": ["ensemble_plugins.detection"]})
    config.setdefault("visualizer", stock.VISUALIZER)  # DetInferencer fails without one
    fill_sizes(config, trained)
    # A test does not use the grid's settings, but they shape weights that must load.
    head = config.model.get("bbox_head") or {}
    stored = trained.config.get("model", {}).get("bbox_head", {}) if trained else {}
    if "grid" in head and "grid" in stored:
        head["grid"] = stored["grid"]


def deployed(checkpoint: Checkpoint) -> tuple[nn.Module, Tensor]:
    """The network takes normalised images and returns the head's maps, before NMS."""
    if acf.is_face_detector(checkpoint):
        return acf.deployed(checkpoint)
    steps = stock.stock_config(checkpoint)["test_dataloader"]["dataset"]["pipeline"]
    scale = next((step["scale"] for step in steps if step.get("scale")), (640, 640))
    width, height = (-(-side // 32) * 32 for side in scale)
    return stock.stock_detector(checkpoint), torch.randn(2, 3, height, width)


def export(checkpoint: Checkpoint, folder: Path) -> float:
    if acf.is_face_detector(checkpoint):
        return acf.export(checkpoint, folder)
    config = stock.with_own_backbone(stock.stock_config(checkpoint), folder)
    written = stock.write_export(
        folder, config, checkpoint.classes, stock.stock_weights(checkpoint)
    )
    exported: Any
    exported, images = deployed(written)
    trained = stock.trained_detector(checkpoint)
    features = [detector.extract_feat(images[:1]) for detector in (trained, exported)]
    if hasattr(trained, "bbox_head"):
        features = [trained.bbox_head(features[0]), exported.bbox_head(features[1])]
    return largest_difference(*features)


@torch.no_grad()
def predict(checkpoint: Checkpoint, paths: Sequence[Path], device: str) -> Iterator[dict[str, Any]]:
    detector: Any = stock.stock_detector(checkpoint).to(device)
    steps = stock.stock_config(checkpoint)["test_dataloader"]["dataset"]["pipeline"]
    pipeline, classes = Compose(with_our_loader(steps)), checkpoint.classes
    for path in track(paths, "predict", len(paths)):
        packed = pipeline({"img_path": str(path), "img_id": 0})
        (sample,) = detector.test_step({key: [value] for key, value in packed.items()})
        found = sample.pred_instances
        rows = zip(found.labels.tolist(), found.scores.tolist(), found.bboxes.tolist(), strict=True)
        detections = [{"label": classes[i], "score": score, "box": box} for i, score, box in rows]
        for detection, ellipse in zip(detections, found.get("ellipses", ()), strict=False):
            detection["ellipse"] = ellipse.tolist()
        yield {"path": str(path), "detections": detections}


def pictures(details: dict[str, Any]) -> dict[str, Figure]:
    figures = {}
    if all("fppi" in arm for arm in details.values()):
        figures["ROC"], axes = new_plot("false positives an image", "true-positive rate")
        for name, roc in details.items():
            axes.step([*roc["fppi"], 1], [*roc["tpr"], roc["tpr"][-1]], where="post", label=name)
        axes.axvline(0.1, color="grey", linewidth=0.5)
        axes.legend()
    if all("covered" in arm for arm in details.values()):
        figures["Occlusion"], axes = new_plot("share of each object covered", "recall")
        for name, arm in details.items():
            axes.plot(*zip(*sorted(arm["covered"]), strict=True), marker="o", label=name)
        axes.legend()
    return figures
