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
from ensemble_plugins.detection.teaching import is_taught, kind_of, student_of
from ensemble_plugins.io.progress import say

_SIZING = {"Resize", "Pad"}
_FINDABLE = 10  # pixels, of the median object in the class with the smallest
_LEAST_GAIN = 1.5  # in scale, for which tiles are worth their time
_TILE, _LEAST_OVERLAP = 384, 48
_LONGEST = 6144  # a square image of that side takes 450 MB in float32


def _pipeline(config: Any, stage: str) -> list[dict[str, Any]]:
    return config[f"{stage}_dataloader"]["dataset"].get("pipeline") or []


def _predict_in_tiles(config: Config, size: int, overlap: int, scale: Any) -> None:
    detector = config.model.student if is_taught(config.model) else config.model
    config.model.tiles = {"type": detector.type, "size": size, "overlap": overlap}
    detector.type = "TiledDetector"
    if scale and (steps := _pipeline(config, "test")):
        others = (step for step in steps[1:] if kind_of(step) not in _SIZING)
        steps[1:] = [{"type": "Resize", "scale": scale, "keep_ratio": True}, *others]
        if len(resizing_steps(config, "test")) > 1:
            raise ValueError("a second resizing would undo the tiles: set tta_pipeline=None")


def drop_tiles(model: dict[str, Any], stored: dict[str, Any]) -> None:
    """Make a checkpoint's detector take whole photos at a tile's size, so that new data decides."""
    if not (tiles := model.pop("tiles", None)):
        return
    model["type"] = tiles["type"]
    for node in nested_dicts([stored.get("train_dataloader"), stored.get("test_dataloader")]):
        if steps := node.get("pipeline"):
            node["pipeline"] = [step for step in steps if kind_of(step) != "ObjectWindow"]
    for step in resizing_steps(stored, "test"):
        step["scale"] = tiles["size"], tiles["size"]
    if "Pad" not in map(kind_of, steps := _pipeline(stored, "test")):
        steps.insert(-1, {"type": "Pad", "size_divisor": 32})


def _plan(config: Config) -> tuple[int, int, int] | None:
    """Return the photos' longer side, a tile's side and the overlap, if tiles are needed."""
    records, given = stage_records(config, "train"), scale_of(config, "test", "train")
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
    is_ours = "split" in (config.get("train_dataloader") or {}).get("dataset", {})
    is_open = is_ours and not scale_of(config, "test", "train")
    if (wanted := config.pop("tiles", is_open)) not in (True, False, None):
        raise ValueError(f"tiles must be True or False, got {wanted!r}")
    stored = student_of(trained.config.get("model", {})).get("tiles") if trained else None
    if "tiles" not in config.model:
        if trained and stored:
            scale = scale_of(trained.config, "test")
            _predict_in_tiles(config, stored["size"], stored["overlap"], scale)
        elif wanted and not trained:
            if not is_ours:
                raise ValueError("tiles=True needs a CocoFolderDataset: use TiledDetector by hand")
            _train_on_windows(config)
    if "tiles" in config.model:
        config.test_dataloader.batch_size = 1


def _train_on_windows(config: Config) -> None:
    training, tested = (_pipeline(config, stage) for stage in ("train", "test"))
    loads = [place for place, step in enumerate(training) if kind_of(step) == "LoadAnnotations"]
    # CenterNet's and CornerNet's tests pad an image in ways that their heads must know of.
    if not loads or not {*map(kind_of, tested[1:-1])} <= {*_SIZING, "LoadAnnotations"}:
        return
    if plan := _plan(config):
        side, size, overlap = plan
        training.insert(loads[0] + 1, {"type": "ObjectWindow", "share": round(size / side, 4)})
        for step in resizing_steps(config, "train"):
            step["scale"] = [(size, size)] * 2 if np.ndim(step["scale"]) > 1 else (size, size)
        _predict_in_tiles(config, size, overlap, (side, side))
        say(
            f"the objects are small, so photos are scaled to {side} px and searched in tiles of "
            f"{size} px. --cfg-options tiles=False takes each whole"
        )
