"""Choosing the readers of a config's COCO files, and the order of its classes."""

import json
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from mmdet.datasets import CocoDataset
from mmengine import Config

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.detection.data import NamedCocoDataset, NamedCocoMetric, tidy
from ensemble_plugins.io.rows import read_text

_STAGES = "train", "val", "test"


class _Listing(NamedTuple):
    boxes: dict[str, int]
    """How many each category has, in the file's order."""
    is_untidy: bool


@lru_cache(maxsize=8)
def _read(path: Path, stamp: object) -> _Listing:
    try:
        content = json.loads(read_text(path))
        is_untidy = tidy(content)
        counts = Counter(entry["category_id"] for entry in content["annotations"])
        return _Listing({c["name"]: counts[c["id"]] for c in content["categories"]}, is_untidy)
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not in COCO's format ({error!r}): correct it") from None


def _of_type(node: Any, kind: str) -> list[dict[str, Any]]:
    kinds = kind, f"mmdet.{kind}", f"Named{kind}"
    return [
        each for each in nested_dicts(node) if each.get("type") in kinds and each.get("ann_file")
    ]


def _files(config: Any) -> list[tuple[dict[str, Any], Path, _Listing]]:
    """Return each ``CocoDataset`` whose file is on this machine, those that train first."""
    found = []
    for node in _of_type([config.get(f"{stage}_dataloader") for stage in _STAGES], "CocoDataset"):
        if (path := Path(node.get("data_root") or "", node["ann_file"]).absolute()).is_file():
            found.append((node, path, _read(path, (path.stat().st_mtime_ns, path.stat().st_size))))
    return found


def _check_left_out(classes: Sequence[str], path: Path, listing: _Listing) -> None:
    if not (lost := {n: count for n, count in listing.boxes.items() if count and n not in classes}):
        return
    named = ", ".join(f"{name!r} ({count:,} boxes)" for name, count in [*lost.items()][:5])
    if unknown := [name for name in classes if name not in listing.boxes]:
        raise ValueError(
            f"{path} has no class {unknown[0]!r}, and metainfo.classes lacks its {named}: "
            "list the file's own names there"
        )
    warnings.warn(f"metainfo.classes leaves out {named} of {path}", stacklevel=1)


def _classes(config: Config, trained: Checkpoint | None) -> list[str]:
    """Return the config's classes, in the order of the labels that mmdet trains a model with."""
    node, path, listing = _files(config)[0]
    stated = (node.get("metainfo") or {}).get("classes")
    if not stated:
        sizes = {each.get("num_classes") for each in nested_dicts(config.model)}
        stated = (
            [*listing.boxes] if len(listing.boxes) in sizes else CocoDataset.METAINFO["classes"]
        )
    stated = read_text(Path(stated)).splitlines() if isinstance(stated, str) else [*stated]
    _check_left_out(stated, path, listing)
    if trained and trained.classes != stated and set(trained.classes) == set(stated):
        return trained.classes
    order = [*(_files(trained.config) if trained else ()), (node, path, listing)][0][2].boxes
    return [*(n for n in order if n in stated), *(n for n in stated if n not in order)]


def follow_coco_files(config: Config, trained: Checkpoint | None) -> None:
    """Put ``metainfo`` in the labels' order, and use our readers where mmdet's would go wrong."""
    if not (files := _files(config)):
        return
    classes, misreads = _classes(config, trained), False
    for node, _, listing in files:
        metainfo = node.get("metainfo") or {}
        if [*metainfo.get("classes", CocoDataset.METAINFO["classes"])] != classes:
            node["metainfo"] = {**metainfo, "classes": tuple(classes)}
        listed = [name for name in listing.boxes if name in classes]
        misreads |= listing.is_untidy or listed != classes[: len(listed)]
    if misreads:
        for node, _, _ in files:
            node["type"] = NamedCocoDataset.__name__
        for node in _of_type([config.get(f"{stage}_evaluator") for stage in _STAGES], "CocoMetric"):
            node["type"] = NamedCocoMetric.__name__
