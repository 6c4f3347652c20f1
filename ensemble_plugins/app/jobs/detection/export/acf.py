"""Deploying the face detector. mmdet has no stock form of it, so its export carries its code."""

from pathlib import Path

import torch
from torch import Tensor, nn

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.deploy.export import largest_difference
from ensemble_plugins.app.jobs.detection.export import stock
from ensemble_plugins.app.jobs.detection.export.folder import write_export
from ensemble_plugins.detection.acf import CHANNELS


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
    trained, channels = deployed(checkpoint)
    written = write_export(folder, config, checkpoint.classes, trained.state_dict())
    exported, _ = deployed(written)
    return largest_difference(trained(channels), exported(channels))
