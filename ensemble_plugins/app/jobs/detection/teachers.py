"""The config keys ``teachers`` and ``unlabelled``."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.datasets.transforms import PackDetInputs
from mmdet.registry import DATASETS
from mmengine import Config

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.app.jobs.detection.from_data import scale_of
from ensemble_plugins.detection.data import records_of
from ensemble_plugins.detection.teaching import (
    TRACE_KEYS,
    WHOLE_SIZE,
    is_taught,
    student_of,
    taught,
)
from ensemble_plugins.io.copies import without_near_copies
from ensemble_plugins.io.images import expand_images
from ensemble_plugins.io.signatures import CLASS, signatures_of

_LARGEST_WHOLE = 1024


def set_teachers(config: Config, trained: Checkpoint | None) -> None:
    """Put the model in a ``TaughtDetector`` if it has teachers or members. A test needs neither."""
    if trained:
        was_taught = is_taught(trained.config.get("model", config.model))
        config.model = taught(config.model, []) if was_taught else student_of(config.model)
        return
    given = config.get("teachers", config.model.get("teachers"))
    teachers = [given] if isinstance(given, str) else list(given or ())
    is_helped = teachers or config.model.get("members")
    config.model = taught(config.model, teachers) if is_helped else student_of(config.model)
    if teachers:  # where the engine looks, to score no image that one of them trained on
        config.teachers = teachers
        _take_settings(config)


def _take_settings(config: Config) -> None:
    """Hand ``teaching.fade`` to the detector, and refuse the keys that it would ignore."""
    given = dict(config.get("teaching") or {})
    if "fade" in given:
        config.model.fade = given.pop("fade")
    if given:
        raise ValueError(
            f"a detector does not take teaching.{min(given)}: "
            "set model.teacher_weight or model.whole_size"
        )


def trace_views(config: Config) -> None:
    """Have each training sample say what it shows, so that a teacher sees an image only once."""
    if not config.model.get("teachers"):
        return
    if "tiles" in config.model:  # whose objects a teacher could not see in the whole photo
        config.model.setdefault("whole_size", None)
    scale = scale_of(config, "test", "train") or WHOLE_SIZE
    side = int(np.clip(np.max(scale), WHOLE_SIZE, _LARGEST_WHOLE))
    if config.model.setdefault("whole_size", side):
        for step in nested_dicts(config.train_dataloader):
            if str(step.get("type")).endswith("PackDetInputs"):
                keys = step.get("meta_keys") or PackDetInputs().meta_keys
                step["meta_keys"] = (*dict.fromkeys([*keys, *TRACE_KEYS, "levels"]),)


def _paths(dataset: dict[str, Any]) -> set[Path]:
    settings = {**dataset, "pipeline": []} if "pipeline" in dataset else dataset
    return {Path(record["img_path"]) for record in records_of(DATASETS.build(settings))}


def _held_out(config: Config) -> set[Path]:
    """Return the images that the run may score on, and those that its data sets keep for a test."""
    if config.get("all_data"):
        return set()
    training = config.train_dataloader.dataset
    loaders = filter(None, map(config.get, ("val_dataloader", "test_dataloader")))
    held_out = set().union(*(_paths(loader["dataset"]) for loader in loaders))
    if "split" in training:
        held_out |= _paths({**training, "split": "all"}) - _paths(training)
    return held_out


def set_unlabelled(config: Config) -> None:
    """End the training pipeline with ``AddUnlabelled``, without any copy of a held-out image."""
    if not (folder := config.get("unlabelled")):
        return
    if not config.model.get("teachers"):
        raise ValueError("a detector learns from unlabelled images through teachers: add --teacher")
    if "tiles" in config.model:
        raise ValueError(
            "unlabelled images are not cut into tiles: leave them out, or set tiles=False"
        )
    paths = expand_images([Path(folder)])
    kept = without_near_copies(paths, sorted(_held_out(config)))
    step = {
        "type": "AddUnlabelled",
        "folder": str(folder),
        "scale": scale_of(config, "test", "train") or (640, 640),
        "leave_out": sorted(os.path.relpath(path, folder) for path in set(paths) - set(kept)),
        "digest": hashlib.sha256(signatures_of(kept)[:, : CLASS.start].tobytes()).hexdigest()[:16],
    }
    for node in nested_dicts(config.train_dataloader):
        steps = [each for each in node.get("pipeline") or () if each["type"] != step["type"]]
        if steps and steps[-1]["type"].endswith("PackDetInputs"):
            node["pipeline"] = [*steps, dict(step)]
