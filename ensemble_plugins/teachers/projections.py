"""The layers through which a student predicts its teachers' vectors. Deploying drops them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ensemble_plugins.core.diversity import at_least_float32


def standardised(features: Tensor, floor: float = 0.0) -> Tensor:
    """Give each channel, which is dimension 1, a mean of 0 and a variance of 1 over the batch.

    ``floor`` times the mean variance is added to each, so that a near dead channel stays small.
    """
    features, others = at_least_float32(features), (0, *range(2, features.ndim))
    features = features - features.mean(others, keepdim=True)
    variances = features.square().mean(others, keepdim=True)
    return features * (variances + floor * variances.detach().mean() + 1e-5).rsqrt()


def vector_loss(predicted: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the weighted mean of 1 - cosine along dimension 1. No gradient reaches the target.

    >>> vector_loss(torch.tensor([[1.0, 0.0]]), torch.tensor([[0.0, 3.0]]))
    tensor(1.)
    """
    cosines = F.cosine_similarity(at_least_float32(predicted), target.detach())
    return 1 - (cosines.mean() if weights is None else (weights * cosines).sum() / weights.sum())


class Projections(nn.ModuleList):
    """One linear map for each teacher, from the student's standardised features."""

    def __init__(self, width: int, teacher_widths: Sequence[int]) -> None:
        super().__init__(nn.Linear(width, own) for own in teacher_widths)

    def forward(self, features: Tensor) -> list[Tensor]:
        """``features`` is ``(samples, width)``. A sample is an image, or a place in a map."""
        features = standardised(features)
        return [layer(features.to(layer.get_parameter("weight").dtype)) for layer in self]


def teacher_loss(
    predicted: Sequence[Tensor], vectors: Sequence[Tensor], weights: Tensor | None = None
) -> Tensor:
    """Return the mean ``vector_loss`` over teachers.

    All of a network's vectors share a large part, so the batch's mean is taken out.
    """
    shapes = [[tuple(each.shape) for each in side] for side in (predicted, vectors)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"expected teachers' vectors of the shapes {shapes[0]}, got {shapes[1]}")
    pairs = zip(predicted, map(at_least_float32, vectors), strict=True)
    return torch.stack([vector_loss(own, its - its.mean(0), weights) for own, its in pairs]).mean()
