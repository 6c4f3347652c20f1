"""One image's detections as arrays, which is how the scorers take them."""

from typing import Any, NamedTuple

import numpy as np


class Found(NamedTuple):
    """Detections in the original image's pixels, best first."""

    scores: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray
    """``(detections, 4)``: x1, y1, x2, y2."""
    regions: np.ndarray
    """FDDB's form: x, y, width and height, or the ellipses of a detector that gives them."""

    @classmethod
    def of(cls, instances: Any) -> "Found":
        """Convert mmdet's ``pred_instances``, or the dictionary that a metric gets for them."""
        keys = [key for key in ("scores", "labels", "bboxes", "ellipses") if key in instances]
        scores, labels, boxes, *ellipses = (instances[key].cpu().double().numpy() for key in keys)
        regions = (
            ellipses[0] if ellipses else np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
        )
        return cls(scores, labels, boxes, regions).take(np.argsort(-scores, kind="stable"))

    def take(self, index: np.ndarray) -> "Found":
        return Found(*(values[index] for values in self))

    def rows(self) -> np.ndarray:
        """Return each region followed by its score."""
        return np.column_stack([self.regions, self.scores])
