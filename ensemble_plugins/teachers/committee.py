"""Several teachers as one, weighted by how well each classifies the user's held-out images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ensemble_plugins.core.calibration import fit_temperature, fit_weights
from ensemble_plugins.core.multi_label import as_single_label
from ensemble_plugins.core.ridge import fit_ridge

WIDTH = 256
"""Of the one vector that a committee gives for an image."""


class Examples(NamedTuple):
    """Labelled images, as each teacher sees them."""

    vectors: Sequence[Tensor]
    labels: Tensor


@dataclass
class Head:
    """A teacher's classifier. One with ``own`` logits has them in its vectors' last columns."""

    mean: Tensor
    weight: Tensor
    own: int = 0
    bias: Tensor | None = None
    """Only with several labels an image, where no label's logit offsets another's."""

    def features(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors[:, : len(self.mean)].float() - self.mean)

    def logits(self, vectors: Tensor) -> Tensor:
        if self.own:
            return vectors[:, -self.own :].float()
        return F.linear(self.features(vectors), self.weight, self.bias)


def fit_head(
    vectors: Tensor, labels: Tensor, classes: int, own: bool = False
) -> tuple[Head, Tensor]:
    """Return a linear head, and each training image's logits from a fit that left it out."""
    features = vectors[:, : vectors.shape[1] - classes * own].float()
    mean = features.mean(0)
    targets = F.one_hot(labels, classes) if labels.ndim == 1 else labels
    ridge = fit_ridge(F.normalize(features - mean), targets, centre=False)
    bias = None if labels.ndim == 1 else ((labels.sum(0) + 0.5) / (len(labels) + 1)).logit()
    return Head(mean, ridge.weight, classes * own, bias), ridge.left_out + (
        0 if bias is None else bias
    )


def _cost(logits: Tensor, labels: Tensor) -> float:
    return F.cross_entropy(logits / fit_temperature(logits, labels), labels).item()


@dataclass
class Committee:
    heads: list[Head]
    weights: Tensor
    """Each teacher's factor in the committee's logits. All are 0 if none beats the student."""
    accuracies: list[float]
    """On the held-out images: each teacher's, the frozen student's, then the committee's."""
    whitening: Tensor

    @property
    def shares(self) -> Tensor:
        return F.normalize(self.weights, p=1, dim=0)

    def joined(self, vectors: Sequence[Tensor]) -> Tensor:
        """Return unit vectors whose cosine is the weighted mean of the teachers' cosines."""
        trios = zip(self.heads, vectors, self.shares.sqrt(), strict=True)
        return torch.cat([share * head.features(own) for head, own, share in trios], dim=1)

    def targets(self, vectors: Sequence[Tensor]) -> Tensor:
        """Return what the student learns to predict, ``(images, WIDTH)``."""
        return F.normalize(self.joined(vectors) @ self.whitening)

    def logits(self, vectors: Sequence[Tensor]) -> Tensor:
        trios = zip(self.heads, vectors, self.weights, strict=True)
        return torch.stack([weight * head.logits(own) for head, own, weight in trios]).sum(0)

    def probabilities(self, vectors: Sequence[Tensor]) -> Tensor:
        logits = self.logits(vectors)
        return logits.softmax(1) if self.heads[0].bias is None else logits.sigmoid()

    def to(self, device: torch.device | str) -> "Committee":
        heads = [Head(**tree_map_only(Tensor, lambda t: t.to(device), vars(h))) for h in self.heads]
        return Committee(heads, self.weights.to(device), self.accuracies, self.whitening.to(device))


def _half_whitening(joined: Tensor) -> Tensor:
    """Keep the principal components, each divided by the square root of its standard deviation.

    Fine differences then count for more than in the raw vectors, and noise is not blown up.
    """
    variances, axes = torch.linalg.eigh((joined.T @ joined).double())
    scales = variances.clamp(min=1e-4 * variances[-1].item() + 1e-12) ** -0.25
    kept = (axes * scales)[:, -WIDTH:].float()
    return F.pad(kept, (0, WIDTH - kept.shape[1]))


def fit_committee(
    train: Examples,
    held_out: Examples | None,
    classes: int,
    has_head: Sequence[bool],
    weighs: bool = True,
) -> Committee:
    """Weigh the teachers. The last of each ``vectors`` is the student's, before it is trained.

    A teacher counts only if its held-out likelihood is higher than the frozen student's. Without
    held-out images, each training image is scored by a head that left it out. With
    ``weighs=False``, all the teachers count equally.
    """
    pairs = zip(train.vectors, [*has_head, False], strict=True)
    fits = [fit_head(vectors, train.labels, classes, own) for vectors, own in pairs]
    heads, logits = map(list, zip(*fits, strict=True))
    labels = (held_out or train).labels
    if held_out:
        logits = [head.logits(own) for head, own in zip(heads, held_out.vectors, strict=True)]
    stacked, labels = as_single_label(torch.stack(logits), labels)
    logits = [*stacked]
    *costs, students = (_cost(each, labels) for each in logits)
    better, weights = torch.tensor(costs) < students, torch.zeros(len(costs))
    scores = torch.stack(logits[:-1])
    if not weighs:
        better, weights = torch.ones_like(better), torch.ones_like(weights)
    elif better.any():
        weights[better] = fit_weights(scores[better], labels)
    together = (weights[:, None, None] * scores).sum(0) if better.any() else logits[-1]
    accuracies = [(each.argmax(1) == labels).double().mean().item() for each in (*logits, together)]
    committee = Committee(heads[:-1], weights, accuracies, torch.empty(0))
    committee.whitening = _half_whitening(committee.joined(train.vectors[:-1]))
    return committee
