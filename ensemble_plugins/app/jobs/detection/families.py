"""Refusing, before it trains, a detector that could not be tested or deployed afterwards."""

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.detection.teaching import kind_of

_OWN_TEACHER = (
    "builds its teacher from another config file: take its student's config, and add --teacher"
)
_TEXT = "finds objects by a text prompt: choose a detector with fixed classes"
_UNSUPPORTED = {
    "Detectron2Wrapper": "wraps a model of another library: choose one of mmdet's own",
    "FastRCNN": "needs proposals from a file: choose FasterRCNN",
    "GLIP": _TEXT,
    "GroundingDINO": _TEXT,
    "KnowledgeDistillationSingleStageDetector": _OWN_TEACHER,
    "LAD": _OWN_TEACHER,
    "RPN": "proposes boxes and does not name them: choose FasterRCNN",
    "SoftTeacher": "needs data sets of its own: take its detector's config, and add --unlabelled",
}


def check_family(model: Mapping[str, Any]) -> None:
    for node in nested_dicts(model):
        kind = kind_of(node)
        if "tracker" in node:
            raise ValueError(f"{kind} tracks objects in videos: take its detector's config")
        if kind == "MultiInstanceBBoxHead" and (node.get("num_classes") or 1) > 1:
            raise ValueError("CrowdDet takes one class: choose another detector")
        if kind in _UNSUPPORTED:
            raise ValueError(f"{kind} {_UNSUPPORTED[kind]}")


class RehearsalHook(Hook):
    """Predicts one test image, since some detectors need an op for that which training does not."""

    @torch.no_grad()
    def before_train(self, runner: Runner) -> None:
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        batch = pseudo_collate([runner.test_loop.dataloader.dataset[0]])
        try:
            model.eval()
            model.test_step(batch)
        except NotImplementedError as error:
            raise ValueError(f"this detector could not be tested: {error}") from error
