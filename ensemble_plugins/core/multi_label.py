"""Several labels an image, as one choice between two classes for each label."""

import torch
from torch import Tensor


def as_two_classes(logits: Tensor) -> Tensor:
    """Turn ``(..., samples, labels)`` logits into ``(..., samples * labels, 2)``.

    The softmax of each pair is that label's sigmoid, so the formulas for one label apply.

    >>> as_two_classes(torch.tensor([[1.0, -2.0]])).tolist()
    [[0.0, 1.0], [0.0, -2.0]]
    """
    return torch.stack([torch.zeros_like(logits), logits], -1).flatten(-3, -2)


def as_single_label(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return logits and class numbers for cross-entropy, from class numbers or 0/1 rows."""
    return (
        (logits, labels) if labels.ndim == 1 else (as_two_classes(logits), labels.flatten().long())
    )
