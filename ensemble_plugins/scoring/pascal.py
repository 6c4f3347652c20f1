"""Average precision for one class of boxes, as reported on AFW and PASCAL Faces."""

from pathlib import Path

import numpy as np

from ensemble_plugins.core.checks import check_weight
from ensemble_plugins.io.faces.pascal import read_annotations, read_detections
from ensemble_plugins.scoring.boxes import average_precision, judge, nearest_boxes

_BOTH_EDGES = np.array([0, 0, 1, 1])  # the protocol counts both edge pixels of a box


def score_boxes(
    annotations: str | Path, detections: str | Path, label: str = "face", min_size: float = 0
) -> dict[str, float]:
    """Score a detection file by VOC's rule since 2010: an IoU of 0.5, and every point of the curve.

    Args:
        annotations: a folder of VOC XML files, or a text file.
        detections: a file with rows of image, score, x1, y1, x2, y2.
        label: the class to read from XML files.
        min_size: objects with a shorter side, like difficult ones, are neither hits nor mistakes.
    """
    check_weight("min_size", min_size)
    truth = read_annotations(Path(annotations), label)
    if not any(map(len, truth.values())):
        raise ValueError(f"{annotations} holds no box of the class {label!r}: check it and --label")
    found = read_detections(Path(detections), set(truth))
    scores, hits, total = [], [], 0
    for name, objects in truth.items():
        ranked = found.pop(name)
        ranked = ranked[np.argsort(-ranked[:, 0], kind="stable")]
        boxes = objects[:, :4] + _BOTH_EDGES
        large = (boxes[:, 2:] - boxes[:, :2] >= min_size).all(1)
        wanted = np.flatnonzero(large & (objects[:, 4] == 0))
        counted, hit = judge(nearest_boxes(ranked[:, 1:] + _BOTH_EDGES, boxes), wanted)
        scores.append(ranked[counted, 0])
        hits.append(hit[counted])
        total += len(wanted)
    if not total:
        raise ValueError(f"every box in {annotations} is difficult or under --min-size")
    is_hit = np.concatenate(hits)
    precision = average_precision(np.concatenate(scores), is_hit, total)
    return {"average_precision": precision, "recall": int(is_hit.sum()) / total, "objects": total}
