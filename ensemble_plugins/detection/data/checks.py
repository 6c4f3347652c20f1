"""Faults in a data set that would waste a training, found before it starts."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmdet.registry import DATASETS
from mmengine import Config

from ensemble_plugins.detection.data.records import Record, boxes_of, records_of, wanted_of
from ensemble_plugins.engine.config.editing import nested_dicts
from ensemble_plugins.io.boxes.records import check_inside, checked_size
from ensemble_plugins.io.faces.fddb import bounding_boxes


def check_placed(records: Sequence[Record]) -> None:
    """Refuse boxes that do not fit their photos."""
    paths = [record["img_path"] for record in records]
    sizes = [(record["width"], record["height"]) for record in records]
    boxes = [  # a face's own box is cut at the edge, which would hide it
        bounding_boxes(record["ellipses"]) if "ellipses" in record else boxes_of(record)
        for record in records
    ]
    check_inside(paths, boxes, sizes)


def require_boxes(records: Sequence[Record], sources: Sequence[Any], split: str) -> None:
    """Refuse a split with nothing to learn or find. ``sources`` are its annotation files."""
    if not any(len(wanted_of(record)) for record in records):
        place = os.path.commonpath(list(map(os.path.abspath, sources)))
        raise ValueError(
            f"{place} has no boxes to use in the {len(records):,} images of the {split} "
            "split: label them, with boxes in pixels, or give data that has some"
        )


def _sized_records(dataset: Any, upright: bool) -> list[Record]:
    """Return the records of images with boxes, once their stated sizes hold for those on disk."""
    records = [each for each in records_of(dataset) if {"width", "instances"} <= each.keys()]
    for record in records:
        if upright and (path := Path(record["img_path"])).is_file():
            stated = float(record["width"]), float(record["height"])
            record["width"], record["height"] = checked_size(path, stated, dataset.ann_file)
    return records


def check_mmdet_data(config: Config, training: bool) -> None:
    """Do for mmdet's own data sets what ours do as they load."""
    only_writes = any(
        node.get("format_only") for node in nested_dicts(config.get("test_evaluator"))
    )
    for stage in ("test", "train") if training else ("test",):
        nodes = list(nested_dicts(config.get(f"{stage}_dataloader")))
        # These ways to load an image leave it as it is stored, whatever its EXIF tag.
        ways = [str(node.get("color_type")) for node in nodes]
        upright = not any(way.endswith(("ignore_orientation", "unchanged")) for way in ways)
        datasets = [
            DATASETS.build({**node, "pipeline": []})
            for node in nodes
            if node.get("ann_file") and "split" not in node
        ]
        records = [record for dataset in datasets for record in _sized_records(dataset, upright)]
        check_placed(records)
        if records and not (stage == "test" and only_writes):
            require_boxes(records, [dataset.ann_file for dataset in datasets], stage)
