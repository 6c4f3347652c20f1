"""One image's detections as arrays, which is how the scorers take them."""

from typing import Any, NamedTuple

import numpy as np


class Found(NamedTuple):
    """Detections in the original image's pixels, best first."""

    scores: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray
    """``(detections, 4)``: x1, y1, x2, y2."""
    ellipses: np.ndarray | None = None
    """``(detections, 5)``, from a detector that gives them."""

    @classmethod
    def of(cls, instances: Any) -> "Found":
        """Convert mmdet's ``pred_instances``, or the dictionary that a metric gets for them."""
        keys = [key for key in ("scores", "labels", "bboxes", "ellipses") if key in instances]
        found = cls(*(instances[key].cpu().double().numpy() for key in keys))
        return found.take(np.argsort(-found.scores, kind="stable"))

    def take(self, index: np.ndarray) -> "Found":
        return Found(*(values[index] for values in self if values is not None))

    def box_rows(self) -> np.ndarray:
        """Return rows of x, y, width, height and score."""
        starts = self.boxes[:, :2]
        return np.column_stack([starts, self.boxes[:, 2:] - starts, self.scores])

    def rows(self) -> np.ndarray:
        """Return FDDB's rows: each ellipse, or else each box, followed by its score."""
        if self.ellipses is None:
            return self.box_rows()
        return np.column_stack([self.ellipses, self.scores])
