"""Scoring detections against the records of any mmdet data set."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ensemble_plugins.detection.data.records import Record, boxes_of, wanted_of
from ensemble_plugins.detection.evaluation.found import Found
from ensemble_plugins.scoring.boxes import judge, nearest_objects, overlaps, shared_areas
from ensemble_plugins.scoring.fddb import ROC, match_image

_OVERLAPPED = 0.3  # of a box's area


def _nearest(record: Record, found: Found) -> np.ndarray:
    same_class = found.labels[:, None] == [each["bbox_label"] for each in record["instances"]]
    return nearest_objects(overlaps(found.boxes, boxes_of(record)) * same_class)


def matches_of(record: Record, found: Found) -> np.ndarray:
    """Return :func:`match_image`'s result, or its like where there are only boxes."""
    if "ellipses" in record:
        size = record["width"], record["height"]
        return match_image(record["ellipses"], found.rows().tolist(), size)
    counted, hits = judge(_nearest(record, found), wanted_of(record))
    return np.column_stack([found.scores, hits, hits])[counted]


def roc_of(records: Sequence[Record], found: Sequence[Found]) -> ROC:
    matches = [matches_of(*image) for image in zip(records, found, strict=True)]
    return ROC.from_matches(matches, sum(len(wanted_of(record)) for record in records))


def with_overlap_levels(record: Record) -> Record:
    """Give each box with no ``occlusion`` the level ``"overlapped"`` or ``"clear"``."""
    boxes = boxes_of(record)
    shared = shared_areas(boxes, boxes)
    others = (shared - np.diag(shared.diagonal())).max(1, initial=0)
    levels = np.where(others > _OVERLAPPED * shared.diagonal(), "overlapped", "clear").tolist()
    pairs = zip(record["instances"], levels, strict=True)
    return {**record, "instances": [{"occlusion": level, **each} for each, level in pairs]}


def recall_by_level(
    records: Sequence[Record], found: Sequence[Found], threshold: float
) -> dict[str, float]:
    """Return the recall for each value of ``occlusion`` among the objects that have one."""
    outcomes = defaultdict(list)
    for record, detections in zip(records, found, strict=True):
        hits = _nearest(record, detections)[detections.scores >= threshold]
        for index in wanted_of(record):
            if level := record["instances"][index].get("occlusion"):
                outcomes[level].append(index in hits)
    return {level: float(np.mean(hits)) for level, hits in outcomes.items()}
