"""Faults in a data set that would waste a training, found before it starts."""

import os
from collections.abc import Sequence
from typing import Any

from ensemble_plugins.detection.data.records import Record, boxes_of, wanted_of
from ensemble_plugins.io.boxes.records import check_inside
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
