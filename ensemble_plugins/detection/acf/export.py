"""Deploying the face detector. mmdet has no stock form of it, so its export needs this package."""

from pathlib import Path

import torch
from torch import Tensor, nn

from ensemble_plugins.detection import stock
from ensemble_plugins.detection.acf.channels import CHANNELS
from ensemble_plugins.engine.checkpoint import FORMAT_VERSION, Checkpoint
from ensemble_plugins.engine.export import largest_difference
from ensemble_plugins.io.weights import write_weights


def is_face_detector(checkpoint: Checkpoint) -> bool:
    return str(checkpoint.config.get("model", {}).get("type")).endswith("ACFDetector")


def deployed(checkpoint: Checkpoint) -> tuple[nn.Module, Tensor]:
    """The network takes the channels of 640 x 480 pixels, and scores each window of them."""
    detector = stock.trained_detector(checkpoint)
    detector.grid = None
    return detector, torch.randn(2, CHANNELS, 120, 160)


def export(checkpoint: Checkpoint, folder: Path) -> float:
    config = stock.stock_config(checkpoint)
    config["model"].pop("grid", None)
    config["custom_imports"] = {"imports": ["ensemble_plugins.detection"]}
    text = stock.config_text(config)
    (folder / "config.py").write_text(text, encoding="utf-8")
    classes = {"classes": checkpoint.classes}
    meta = {"cfg": text, "dataset_meta": classes, "format_version": FORMAT_VERSION}
    trained, channels = deployed(checkpoint)
    write_weights(folder / "model.pth", {"meta": meta, "state_dict": trained.state_dict()})
    exported, _ = deployed(Checkpoint.read(folder / "model.pth"))
    return largest_difference(trained(channels), exported(channels))
