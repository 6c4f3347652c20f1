"""FDDB's discrete and continuous ROC."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from ensemble_plugins.io.boxes.records import check_inside
from ensemble_plugins.io.faces.fddb import bounding_boxes, read_detections, read_folds
from ensemble_plugins.io.images import image_size

FALSE_POSITIVE_COUNTS = (50, 100, 284, 500)


def _mask(region: Sequence[float], size: tuple[int, int]) -> np.ndarray:
    """Return the image's pixels inside a box (4 values) or an ellipse (5), flattened.

    The official evaluator draws regions at whole-pixel coordinates, outline included.
    """
    x, y = np.arange(size[0]), np.arange(size[1])[:, None]
    if len(region) == 4:
        left, top, width, height = region
        columns = (x >= int(left)) & (x <= int(left + width))
        return (columns & (y >= int(top)) & (y <= int(top + height))).ravel()
    major, minor, angle, centre_x, centre_y = region
    x, y = x - int(centre_x), y - int(centre_y)
    # Only the square around the ellipse is computed, which is far smaller than most images.
    reach = max(abs(major), abs(minor)) + 1
    columns, rows = abs(x) <= reach, abs(y) <= reach
    x, y = x[columns], y[rows][:, None]
    along = (x * np.cos(angle) + y * np.sin(angle)) / (int(major) + 0.5)
    across = (y * np.cos(angle) - x * np.sin(angle)) / (int(minor) + 0.5)
    mask = rows & columns
    mask[mask.copy()] = (along**2 + across**2 <= 1).ravel()
    return mask.ravel()


def match_image(
    ellipses: np.ndarray, detections: Sequence[Sequence[float]], size: tuple[int, int]
) -> np.ndarray:
    """Return what each detection changes as the threshold falls to its score.

    The result is ``(detections, 3)``: the score, the change in hits, and the change in the
    hits' summed overlap. Matching is redone at each threshold, so a later detection can take
    an earlier one's face.
    """
    ranked = sorted(detections, key=lambda row: -row[-1])
    faces = [_mask(ellipse, size) for ellipse in ellipses]
    areas = np.array([np.count_nonzero(face) for face in faces])
    overlaps = np.zeros((len(ranked), len(faces)))
    totals = np.zeros((len(ranked) + 1, 2))
    for rank, detection in enumerate(ranked):
        mask = _mask(detection[:-1], size)
        shared = np.array([np.count_nonzero(mask & face) for face in faces])
        overlaps[rank] = shared / np.maximum(areas + np.count_nonzero(mask) - shared, 1)
        matched = overlaps[linear_sum_assignment(overlaps[: rank + 1], maximize=True)]
        hits = matched[matched > 0.5]
        totals[rank + 1] = len(hits), hits.sum()
    return np.column_stack([[row[-1] for row in ranked], np.diff(totals, axis=0)])


@dataclass(frozen=True)
class ROC:
    """One point per distinct score, from the highest down, after a first point at the origin."""

    false_positives: np.ndarray
    discrete: np.ndarray
    continuous: np.ndarray
    images: int
    scores: np.ndarray

    @classmethod
    def from_matches(cls, matches: Sequence[np.ndarray], faces: int) -> "ROC":
        """Join the :func:`match_image` results of all images."""
        if faces == 0:
            raise ValueError("the ground truth holds no faces, so no rate can be computed")
        events = np.concatenate([[[np.inf, 0, 0]], *matches])
        events = events[np.argsort(-events[:, 0], kind="stable")]
        hits, overlap = events[:, 1:].cumsum(0).T
        false_positives = np.arange(len(events)) - hits
        last_of_tie = np.append(events[1:, 0] != events[:-1, 0], True)
        return cls(
            false_positives[last_of_tie],
            hits[last_of_tie] / faces,
            overlap[last_of_tie] / faces,
            len(matches),
            events[last_of_tie, 0],
        )

    def threshold(self, per_image: float) -> float:
        """Return the lowest score to keep for at most ``per_image`` false positives an image."""
        return float(self.scores[self.false_positives <= per_image * self.images].min())

    def curve(self) -> dict[str, list[float]]:
        """Return the points to plot, up to one false positive an image."""
        per_image = self.false_positives / self.images
        shown = per_image <= 1
        return {"fppi": per_image[shown].tolist(), "tpr": self.discrete[shown].tolist()}

    def summary(self) -> dict[str, float]:
        budgets = {"0.1fppi": self.images / 10, **{str(n): n for n in FALSE_POSITIVE_COUNTS}}
        return {
            f"{name}@{label}": float(rates[self.false_positives <= budget].max())
            for name, rates in (("tpr", self.discrete), ("continuous", self.continuous))
            for label, budget in budgets.items()
        }


def score_fddb(
    data: str | Path, detections: Iterable[str | Path], folds: Iterable[int] = range(1, 11)
) -> dict[str, float]:
    """Return the true-positive rates on FDDB.

    Args:
        data: FDDB as distributed.
        detections: files, or folders of them. Every image of the folds must be listed, with a count
            of 0 if nothing was found.
        folds: their numbers, from 1 to 10.
    """
    images = read_folds(Path(data), folds)
    found = read_detections(map(Path, detections))
    missing = [image.name for image in images if image.name not in found]
    if missing:
        raise ValueError(
            f"the detections leave out {len(missing)} of {len(images)} images, first {missing[0]}: "
            "list each image (with a count of 0 if need be), or choose the folds with --folds"
        )
    sizes = [image_size(image.path) for image in images]
    boxes = [bounding_boxes(image.ellipses) for image in images]
    check_inside([image.path for image in images], boxes, sizes)
    matches = [
        match_image(image.ellipses, found[image.name], size)
        for image, size in zip(images, sizes, strict=True)
    ]
    return ROC.from_matches(matches, sum(len(image.ellipses) for image in images)).summary()
