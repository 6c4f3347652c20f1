"""A classifier's score without a test loop: of frozen vectors, or of bare logits."""

from collections.abc import Callable
from statistics import fmean

import torch
from torch import Tensor

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.jobs.classification.multi_label import average_precisions
from ensemble_plugins.io.labels.samples import Sample
from ensemble_plugins.teachers.committee import fit_head


def _score(logits: Tensor, labels: Tensor) -> float:
    if labels.ndim > 1:
        return fmean(average_precisions(logits, labels).values() or [0])
    return (logits.argmax(1) == labels).double().mean().item()


def frozen_score(vectors: Tensor, labels: Tensor) -> tuple[str, float]:
    """Each image is scored by a ridge classifier that was fitted on the others."""
    labels = labels if labels.ndim > 1 else labels.unique(return_inverse=True)[1]
    classes = labels.shape[1] if labels.ndim > 1 else int(labels.max()) + 1
    logits = fit_head(vectors, labels, classes, scored=len(labels))[1]
    return "map" if labels.ndim > 1 else "accuracy", _score(logits, labels)


def scorer_of_outputs(
    trained: Checkpoint, samples: list[Sample] | None, exact: Tensor
) -> tuple[str, Callable[[Tensor], float]]:
    metric, labels = "agreement", (exact > 0).long() if trained.multi_label else exact.argmax(1)
    if samples and {name for sample in samples for name in sample.names} <= {*trained.classes}:
        labels = torch.tensor(
            [[name in s.names for name in trained.classes] for s in samples]
        ).long()
        metric, labels = ("map", labels) if trained.multi_label else ("accuracy", labels.argmax(1))
    return metric, lambda logits: _score(logits, labels)
