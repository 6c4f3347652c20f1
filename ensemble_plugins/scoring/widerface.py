"""WIDER FACE's average precision on its easy, medium and hard faces."""

from pathlib import Path

import numpy as np

from ensemble_plugins.io.images import require_folder
from ensemble_plugins.io.matlab import read_variables
from ensemble_plugins.io.rows import read_records

_THRESHOLDS = 1 - np.arange(1, 1001) / 1000


def _read_predictions(path: Path) -> np.ndarray:
    records = list(read_records(path))
    if len(records) != 1:
        raise ValueError(f"{path} must hold one image's name, count and boxes")
    rows = [row.numbers((5,), "x, y, width, height and a score") for row in records[0][1]]
    boxes = np.array(rows).reshape(-1, 5)
    return boxes[np.argsort(-boxes[:, 4], kind="stable")]


def _nearest_faces(boxes: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return the face that each box overlaps most, or -1 below an IoU of 0.5."""
    if not len(faces):
        return np.full(len(boxes), -1)
    # The protocol counts both edge pixels of a box.
    starts, sizes = boxes[:, None, :2], boxes[:, None, 2:4] + 1
    face_starts, face_sizes = faces[:, :2], faces[:, 2:4] + 1
    extent = np.minimum(starts + sizes, face_starts + face_sizes) - np.maximum(starts, face_starts)
    shared = extent.clip(min=0).prod(2)
    overlaps = shared / np.maximum(sizes.prod(2) + face_sizes.prod(1) - shared, 1e-9)
    return np.where(overlaps.max(1) >= 0.5, overlaps.argmax(1), -1)


def _average_precision(scores: np.ndarray, hits: np.ndarray, faces: int) -> float:
    kept = np.searchsorted(np.sort(-scores), -_THRESHOLDS, side="right")
    found = np.searchsorted(np.sort(-scores[hits]), -_THRESHOLDS, side="right")
    precision = np.maximum.accumulate((found / np.maximum(kept, 1))[::-1])[::-1]
    return float((np.diff(found, prepend=0) / faces * precision).sum())


def score_widerface(ground_truth: str | Path, predictions: str | Path) -> dict[str, float]:
    """Score ``predictions/<event>/<image>.txt`` against the official ``wider_*_val.mat`` files."""
    ground_truth, predictions = Path(ground_truth), Path(predictions)
    require_folder(predictions)
    events, names, faces = read_variables(
        ground_truth / "wider_face_val.mat", "event_list", "file_list", "face_bbx_list"
    )
    boxes, nearest = [], []
    for event, event_names, event_faces in zip(events[:, 0], names[:, 0], faces[:, 0], strict=True):
        for name, image_faces in zip(event_names[:, 0], event_faces[:, 0], strict=True):
            boxes.append(_read_predictions(predictions / event[0] / f"{name[0]}.txt"))
            nearest.append(_nearest_faces(boxes[-1], image_faces.astype(float)))
    scores = np.concatenate(boxes)[:, 4]
    if len(scores):
        scores = (scores - scores.min()) / (np.ptp(scores) or 1)

    results = {}
    for level in ("easy", "medium", "hard"):
        (subsets,) = read_variables(ground_truth / f"wider_{level}_val.mat", "gt_list")
        wanted = [image.ravel().astype(int) - 1 for event in subsets[:, 0] for image in event[:, 0]]
        counted, hits = [], []
        for matched, subset in zip(nearest, wanted, strict=True):
            on_subset = np.isin(matched, subset)
            first = np.isin(np.arange(len(matched)), np.unique(matched, return_index=True)[1])
            counted.append(on_subset | (matched < 0))  # a face of another level is no mistake
            hits.append(on_subset & first)
        keep = np.concatenate(counted)
        total = sum(map(len, wanted))
        results[level] = _average_precision(scores[keep], np.concatenate(hits)[keep], total)
    return results
