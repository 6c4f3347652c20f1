"""Matching detected boxes to annotated ones by the PASCAL rule, and average precision."""

import numpy as np


def shared_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the area in common to each pair of ``(x1, y1, x2, y2)`` boxes, ``(first, second)``."""
    starts = np.maximum(first[:, None, :2], second[:, :2])
    return (np.minimum(first[:, None, 2:], second[:, 2:]) - starts).clip(min=0).prod(2)


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU of each pair of ``(x1, y1, x2, y2)`` boxes, ``(first, second)``."""
    shared = shared_areas(first, second)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second)]
    return shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-9)


def nearest_objects(overlap: np.ndarray) -> np.ndarray:
    """Return the object that each detection overlaps most, or -1 below an IoU of 0.5."""
    if not overlap.shape[1]:
        return np.full(len(overlap), -1)
    return np.where(overlap.max(1) >= 0.5, overlap.argmax(1), -1)


def nearest_boxes(found: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Return :func:`nearest_objects` for two sets of boxes, a million pairs at a time."""
    step = max(1, 1_000_000 // max(1, len(objects)))
    parts = np.split(found, range(step, len(found), step))
    return np.concatenate([nearest_objects(overlaps(part, objects)) for part in parts])


def judge(nearest: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which detections count, and which are hits. They are given best first.

    ``wanted`` lists the objects to find. A detection of any other object is no mistake, and a
    second detection of a wanted one is.
    """
    on_wanted = np.isin(nearest, wanted)
    first = np.isin(np.arange(len(nearest)), np.unique(nearest, return_index=True)[1])
    return on_wanted | (nearest < 0), on_wanted & first


def average_precision(
    scores: np.ndarray, hits: np.ndarray, objects: int, thresholds: np.ndarray | None = None
) -> float:
    """Return the area under the precision's envelope, at falling ``thresholds`` or every score."""
    thresholds = np.unique(scores)[::-1] if thresholds is None else thresholds
    kept = np.searchsorted(np.sort(-scores), -thresholds, side="right")
    found = np.searchsorted(np.sort(-scores[hits]), -thresholds, side="right")
    precision = np.maximum.accumulate((found / np.maximum(kept, 1))[::-1])[::-1]
    return float((np.diff(found, prepend=0) / objects * precision).sum())
