"""How much better a teacher tells the user's objects apart than its student does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.structures.bbox import get_box_tensor
from mmengine.dist import all_gather_object
from mmengine.logging import print_log
from torch import Tensor
from torchvision.ops import box_iou

from ensemble_plugins.detection.teaching.members import box_means
from ensemble_plugins.io.progress import say
from ensemble_plugins.teachers.committee import Examples, fit_committee
from ensemble_plugins.teachers.projections import standardised

_LEADS = 0.05, 0.12  # in accuracy: up to the first a teacher has no weight, and from the second all
_MOST_VIEWS, _MOST_BOXES = 256, 32  # the second is for each view
_FOLDS, _FEWEST_EXAMPLES = 4, 10  # the second is for each class
_BACKGROUND, _BACKGROUND_IOU = -1, 0.2


def _examples(sample: Any, other: Any) -> tuple[Tensor, Tensor]:
    """Return a view's boxes and labels. Those of ``other`` that miss them are its background."""
    own, others = (get_box_tensor(each.gt_instances.bboxes).float() for each in (sample, other))
    is_inside = (others[:, 2:] <= others.new_tensor(sample.img_shape[1::-1])).all(1)
    empty = others[is_inside & (box_iou(others, own) < _BACKGROUND_IOU).all(1)][:_MOST_BOXES]
    labels = sample.gt_instances.labels[:_MOST_BOXES]
    return torch.cat([own[:_MOST_BOXES], empty]), F.pad(labels, (0, len(empty)), value=_BACKGROUND)


def _pooled(maps: Sequence[Tensor], boxes: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    """Return the mean of every map within each box, ``(boxes, channels of all maps)``."""
    return torch.cat([box_means(each, boxes, size) for each in maps], 1).float().cpu()


def _accuracies(vectors: Sequence[Tensor], labels: Tensor, folds: Tensor) -> list[float]:
    """Judge the teacher and the student as a classifier's are, on each fold in turn."""
    # The first steps in float16 may overflow.
    vectors = [standardised(each.nan_to_num(0, 0, 0)) for each in vectors]
    (classes, labels), right = labels.unique(return_inverse=True), np.zeros(2)
    for held in (folds == fold for fold in folds.unique()):
        parts = (Examples([each[rows] for each in vectors], labels[rows]) for rows in (~held, held))
        with torch.autocast("cpu", enabled=False):
            committee = fit_committee(next(parts), next(parts), len(classes), [False], weighs=False)
        right += np.array(committee.accuracies[:2]) * held.sum().item()
    return (right / len(labels)).tolist()


class Trial:
    """Collects a teacher's and a student's vectors for the boxes of some batches."""

    def __init__(self) -> None:
        self.batches = self.views = 0
        self.last: Any = None  # lends its boxes to the next view, even in batches of one
        self.images: dict[object, int] = {}
        self.rows: list[tuple[Tensor, ...]] = []

    @torch.no_grad()
    def add(
        self,
        teacher: Sequence[Tensor],
        student: Sequence[Tensor],
        samples: Sequence[Any],
        size: Sequence[int],
    ) -> None:
        """Take both networks' maps of a batch of this height and width."""
        self.batches += 1
        if self.views >= _MOST_VIEWS:
            return
        pairs = zip(samples, [self.last or samples[-1], *samples[:-1]], strict=True)
        self.last = samples[-1]
        boxes, labels = zip(*(_examples(*pair) for pair in pairs), strict=True)
        folds = []
        for sample, own in zip(samples, labels, strict=True):  # an image's views share a fold
            number = self.images.setdefault(sample.get("img_path", self.views), len(self.images))
            folds.append(torch.full((len(own),), number % _FOLDS))
            self.views += 1
        vectors = (_pooled(maps, boxes, size) for maps in (teacher, student))
        self.rows.append((*vectors, torch.cat(labels).cpu(), torch.cat(folds)))

    def accuracies(self) -> list[float]:
        """Return the teacher's and the student's, if two classes have enough boxes to score."""
        teacher, student, labels, folds = map(torch.cat, zip(*self.rows, strict=True))
        is_scored, classes = torch.zeros_like(labels, dtype=torch.bool), 0
        for label in labels.unique():
            own = labels == label
            if own.sum() >= _FEWEST_EXAMPLES and len(folds[own].unique()) > 1:
                is_scored, classes = is_scored | own, classes + 1
        if classes < 2:
            return []
        vectors = teacher[is_scored], student[is_scored]
        return _accuracies(vectors, labels[is_scored], folds[is_scored])

    def verdict(self, name: str) -> float:
        """Return the share of its weight that the teacher keeps, the same in every process."""
        share, line = 1.0, f"teacher {name}: too few boxes to judge it on, weight 1.00"
        if scored := [*filter(None, all_gather_object(self.accuracies()))]:
            teacher, student = np.mean(scored, 0)
            share = float(np.interp(teacher - student, _LEADS, (0, 1)))
            line = (
                f"teacher {name}: accuracy on the boxes {teacher:.3f}, "
                f"the student's {student:.3f}, "
                + (f"weight {share:.2f}" if share else "too small a lead to teach")
            )
        print_log(line, "current")
        say(line)
        return share
