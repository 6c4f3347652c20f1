"""The input size, anchors, schedule and cap on detections that a config leaves as ``None``."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from mmdet.registry import DATASETS
from mmengine import Config

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import nested_dicts, section
from ensemble_plugins.core.checks import check_count
from ensemble_plugins.detection.data import Record, boxes_of, records_of, wanted_of
from ensemble_plugins.detection.teaching import student_of

_DEFAULTS = {"epochs": 24, "object_size": 24}
_IMAGES = 200  # which get `from_data.epochs`
SIDES = 320, 1024
_CROP = 0.8  # of the input size
_FEWEST_DETECTIONS, _CANDIDATES_EACH = 100, 10


class Objects(NamedTuple):
    """The training boxes, each as a fraction of its photo's longer side."""

    sizes: np.ndarray
    ratios: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, records: Sequence[Record]) -> "Objects":
        rows = [
            (*(box[2:] - box[:2]) / max(record["width"], record["height"]), each["bbox_label"])
            for record in records
            for box, each in zip(boxes_of(record), record["instances"], strict=True)
            if not each.get("ignore_flag") and (box[2:] > box[:2]).all()
        ]
        # A split with no boxes is refused once its loader is built.
        widths, heights, labels = np.array(rows or [(1, 1, 0)]).T
        return cls(np.sqrt(widths * heights), heights / widths, labels)

    def by_class(self, quantile: float) -> list[float]:
        """A rare class counts in mAP as much as a common one."""
        return [np.quantile(self.sizes[self.labels == n], quantile) for n in np.unique(self.labels)]


def stage_records(config: Config, stage: str) -> list[Record]:
    return records_of(DATASETS.build({**config[f"{stage}_dataloader"]["dataset"], "pipeline": []}))


def _open(node: Any, key: str) -> list[dict[str, Any]]:
    return [each for each in nested_dicts(node) if each.get(key, 0) is None]


def resizing_steps(config: Any, stage: str) -> list[dict[str, Any]]:
    """Return the steps that resize to a ``scale``, be it given or left open."""
    steps = nested_dicts(config.get(f"{stage}_dataloader"))
    return [step for step in steps if "scale" in step and not step.get("scale_factor")]


def scale_of(config: Any, *stages: str) -> Any:
    """Return the first size that the pipelines of these stages resize to, if there is one."""
    scales = (step["scale"] for stage in stages for step in resizing_steps(config, stage))
    return next(filter(None, scales), None)


def useful_side(records: Sequence[Record], object_size: int) -> float:
    """Return the longer side that gives the smallest objects that size, or else the photos' own."""
    photos = np.median([max(record["width"], record["height"]) for record in records])
    return float(min(object_size / min(Objects.of(records).by_class(0.5)), photos))


def _input_side(records: Sequence[Record], object_size: int) -> int:
    return 32 * round(np.clip(useful_side(records, object_size), *SIDES) / 32)


def _fit_anchors(anchors: dict[str, Any], objects: Objects, side: int) -> None:
    if anchors.get("ratios", 0) is None:
        ratios = np.quantile(objects.ratios, (0.1, 0.5, 0.9))
        anchors["ratios"] = [float(f"{ratio:.2g}") for ratio in ratios]
    if anchors.get("octave_base_scale", 0) is None:
        strides, steps = anchors["strides"], anchors["scales_per_octave"]
        least = np.clip(side * min(objects.by_class(0.1)), 1.5 * strides[0], 4 * strides[0])
        last = side * max(objects.by_class(0.9)) / 2 ** (1 - 1 / steps)
        sizes = np.geomspace(least, max(last, least * strides[-1] / strides[0]), len(strides))
        anchors.update(octave_base_scale=1, base_sizes=[round(size) for size in sizes])


def _epochs(images: int, usual: int) -> int:
    """Steps grow as the root of the images, between a half and four times the usual epochs."""
    return max(1, round(usual * min(4, max(0.5, math.sqrt(_IMAGES / max(images, 1))))))


def detection_limits(records: Sequence[Record]) -> dict[str, int]:
    """Return the settings of ``test_cfg`` that leave room for the most crowded photo."""
    most = max(_FEWEST_DETECTIONS, *(2 * len(wanted_of(record)) for record in records), 0)
    return {"max_per_img": most, "nms_pre": _CANDIDATES_EACH * most}


def final_limits(model: dict[str, Any]) -> dict[str, Any]:
    """Return the part of ``test_cfg`` that caps the detections: the second of two stages."""
    settings = model.get("test_cfg") or {}
    return settings.get("rcnn") or settings


def _fill_limits(config: Config, trained: Checkpoint | None) -> None:
    settings = final_limits(config.model)
    if keys := [key for key in ("max_per_img", "nms_pre") if settings.get(key, 0) is None]:
        stages = ("test",) if trained else ("train", "test")
        limits = detection_limits(
            [each for stage in stages for each in stage_records(config, stage)]
        )
        stored = final_limits(student_of(trained.config.get("model", {}))) if trained else {}
        settings.update({key: max(limits[key], stored.get(key) or 0) for key in keys})
        if (cap := settings.get("max_per_img") or 0) > _FEWEST_DETECTIONS:
            proposals = config.model.test_cfg.get("rpn") or {}
            for key in proposals.keys() & limits.keys():
                proposals[key] = max(proposals[key], _CANDIDATES_EACH * cap)


def rules_of(config: Config) -> dict[str, int]:
    settings = section(config, "from_data", _DEFAULTS) or _DEFAULTS
    for key, value in settings.items():
        check_count(f"from_data.{key}", value)
    return settings


def fill_from_data(config: Config, trained: Checkpoint | None) -> None:
    """Fill in what is ``None``: as ``trained`` had it, or else from the training boxes."""
    settings = rules_of(config)
    _fill_limits(config, trained)
    stored = trained.config if trained else {}
    head = config.model.get("bbox_head")
    anchors = head.get("anchor_generator", {}) if isinstance(head, dict) else {}
    open_anchors = any(anchors.get(key, 0) is None for key in ("ratios", "octave_base_scale"))
    trained_head = student_of(stored.get("model", {})).get("bbox_head")
    if open_anchors and isinstance(trained_head, dict) and "anchor_generator" in trained_head:
        head["anchor_generator"], open_anchors = trained_head["anchor_generator"], False
    steps = [
        s for stage in ("train", "test") for s in resizing_steps(config, stage) if not s["scale"]
    ]
    crops = _open(config.get("train_dataloader"), "crop_size")
    schedules = [] if trained else _open(config.get("train_cfg"), "max_epochs")
    if not (steps or crops or schedules or open_anchors):
        return
    scale = scale_of(stored, "test") or scale_of(config, "train", "test")
    records = stage_records(config, "train") if not scale or schedules or open_anchors else []
    scale = scale or (_input_side(records, settings["object_size"]),) * 2
    for step in steps:
        step["scale"] = scale
    for step in crops:
        step["crop_size"] = (32 * max(1, round(_CROP * max(scale) / 32)),) * 2
    for schedule in schedules:
        schedule["max_epochs"] = _epochs(len(records), settings["epochs"])
    if open_anchors:
        whole = "tiles" in config.model and scale_of(config, "test")
        _fit_anchors(anchors, Objects.of(records), max(whole or scale))
