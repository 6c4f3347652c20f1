"""WIDER FACE's average precision on its easy, medium and hard faces."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ensemble_plugins.io.faces.scored import check_scored, read_region
from ensemble_plugins.io.images import require_folder
from ensemble_plugins.io.matlab import read_variables
from ensemble_plugins.io.rows import read_records
from ensemble_plugins.scoring.boxes import average_precision, judge, nearest_boxes

_THRESHOLDS = 1 - np.arange(1, 1001) / 1000


def _read_predictions(path: Path) -> np.ndarray:
    check_scored([path])
    records = list(read_records(path))
    if len(records) != 1:
        raise ValueError(f"{path} must hold one image's name, count and boxes")
    rows = [read_region(row, (5,), "x, y, width, height and a score") for row in records[0][1]]
    return np.array(rows).reshape(-1, 5)


def _corners(boxes: np.ndarray) -> np.ndarray:
    """The protocol counts both edge pixels of a box."""
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:4] + 1])


def score_levels(ground_truth: Path, boxes_of: Callable[[str], np.ndarray]) -> dict[str, float]:
    """Score the rows of x, y, width, height and score that ``boxes_of("event/image")`` gives."""
    events, names, faces = read_variables(
        ground_truth / "wider_face_val.mat", "event_list", "file_list", "face_bbx_list"
    )
    ranked, nearest = [], []
    for event, event_names, event_faces in zip(events[:, 0], names[:, 0], faces[:, 0], strict=True):
        for name, image_faces in zip(event_names[:, 0], event_faces[:, 0], strict=True):
            boxes = boxes_of(f"{event[0]}/{name[0]}")
            boxes = boxes[np.argsort(-boxes[:, 4], kind="stable")]
            truth = _corners(image_faces.astype(float).reshape(-1, 4))
            ranked.append(boxes[:, 4].copy())
            nearest.append(nearest_boxes(_corners(boxes), truth))
    scores = np.concatenate(ranked)
    if len(scores):
        scores = (scores - scores.min()) / (np.ptp(scores) or 1)

    results = {}
    for level in ("easy", "medium", "hard"):
        (subsets,) = read_variables(ground_truth / f"wider_{level}_val.mat", "gt_list")
        wanted = [image.ravel().astype(int) - 1 for event in subsets[:, 0] for image in event[:, 0]]
        judged = [judge(*image) for image in zip(nearest, wanted, strict=True)]
        counted, hits = map(np.concatenate, zip(*judged, strict=True))
        total = sum(map(len, wanted))
        results[level] = average_precision(scores[counted], hits[counted], total, _THRESHOLDS)
    return results


def score_widerface(ground_truth: str | Path, predictions: str | Path) -> dict[str, float]:
    """Return the average precision on WIDER FACE's easy, medium and hard faces.

    Args:
        ground_truth: the folder of the official ``wider_*_val.mat`` files.
        predictions: a folder with ``<event>/<image>.txt``.
    """
    folder = Path(predictions)
    require_folder(folder)
    return score_levels(Path(ground_truth), lambda name: _read_predictions(folder / f"{name}.txt"))
