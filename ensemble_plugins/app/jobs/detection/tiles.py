"""The config key ``tiles``: windows in training and tiles in a test, for very small objects."""

from typing import Any

import numpy as np
from mmengine import Config

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.app.jobs.detection.from_data import (
    SIDES,
    Objects,
    resizing_steps,
    rules_of,
    scale_of,
    stage_records,
    useful_side,
)
from ensemble_plugins.detection.teaching import is_taught, student_of
from ensemble_plugins.io.progress import say

_FINDABLE = 10  # pixels, of the median object in the class with the smallest
_LEAST_GAIN = 1.5  # in scale, for which tiles are worth their time
_TILE, _LEAST_OVERLAP = 384, 48
_LONGEST = 6144  # a square image of that side takes 450 MB in float32


def _kind(step: dict[str, Any]) -> str:
    return str(step["type"]).removeprefix("mmdet.")


def _pipeline(config: Config, stage: str) -> list[dict[str, Any]]:
    return config[f"{stage}_dataloader"]["dataset"].get("pipeline") or []


def _predict_in_tiles(config: Config, size: int, overlap: int, scale: Any) -> None:
    detector = config.model.student if is_taught(config.model) else config.model
    if "tiles" not in config.model:
        config.model.tiles = {"type": detector.type, "size": size, "overlap": overlap}
        detector.type = "TiledDetector"
    steps = _pipeline(config, "test")
    steps[1:-1] = [{"type": "Resize", "scale": scale, "keep_ratio": True}]
    config.test_dataloader.batch_size = 1


def _plan(config: Config) -> tuple[int, int, int] | None:
    """Return the photos' longer side, a tile's side and the overlap, if tiles are needed."""
    records, given = stage_records(config, "train"), scale_of(config, "test")
    objects, whole = Objects.of(records), max(given or SIDES)
    if whole * min(objects.by_class(0.5)) >= _FINDABLE:
        return None
    # The longest objects must fit into the overlap, which is at most half a tile.
    stretch = np.sqrt(np.maximum(objects.ratios, 1 / objects.ratios))
    longest = max(objects._replace(sizes=objects.sizes * stretch).by_class(0.95))
    side = useful_side(records, rules_of(config)["object_size"])
    side = min(side, min(given or [SIDES[1]]) / 2 / longest, _LONGEST)
    if side < _LEAST_GAIN * whole:
        return None
    overlap = max(_LEAST_OVERLAP, round(1.5 * longest * side))
    size = min(given) if given else int(np.clip(32 * round(overlap / 8), _TILE, SIDES[1]))
    return round(side), size, min(overlap, size // 2)


def fill_tiles(config: Config, trained: Checkpoint | None) -> None:
    """Use tiles as ``trained`` did, or else where resizing would leave too little of the objects.

    By default that is considered only if the config leaves its size open.
    """
    is_open = any(not step["scale"] for step in resizing_steps(config, "test"))
    if (wanted := config.pop("tiles", is_open)) not in (True, False, None):
        raise ValueError(f"tiles must be True or False, got {wanted!r}")
    if trained:
        if tiles := student_of(trained.config.get("model", {})).get("tiles"):
            stored = scale_of(trained.config, "test")
            _predict_in_tiles(config, tiles["size"], tiles["overlap"], stored)
        return
    if "tiles" in config.model:  # as when a tiled checkpoint is fine-tuned
        config.test_dataloader.batch_size = 1
        return
    training = _pipeline(config, "train") if wanted else []
    loads = [place for place, step in enumerate(training) if _kind(step) == "LoadAnnotations"]
    # CenterNet's and CornerNet's tests pad an image in ways that their heads must know of.
    if not loads or not {*map(_kind, _pipeline(config, "test")[1:-1])} <= {"Resize", "Pad"}:
        return
    if plan := _plan(config):
        side, size, overlap = plan
        training.insert(loads[0] + 1, {"type": "ObjectWindow", "share": round(size / side, 4)})
        for step in nested_dicts(training):
            if step.get("scale", 0) is None:
                step["scale"] = size, size
        _predict_in_tiles(config, size, overlap, (side, side))
        say(
            f"the objects are small, so photos are scaled to {side} px and searched in tiles of "
            f"{size} px. --cfg-options tiles=False takes each whole"
        )
