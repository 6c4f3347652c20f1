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
_MOST_FITTED = 20_000
_MOST_SCORES = 2**23  # images times classes, of which weighing keeps several copies
_LEAST_UNSEEN = 32


class Examples(NamedTuple):
    """Labelled images, as each teacher sees them."""

    vectors: Sequence[Tensor]
    labels: Tensor
    seen: Tensor | None = None
    """Which images each network has trained on, ``(networks, images)``. By default none."""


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

    def logits(self, vectors: Tensor, classes: Tensor | slice = slice(None)) -> Tensor:
        if self.own:
            return vectors[:, -self.own :][:, classes].float()
        bias = None if self.bias is None else self.bias[classes]
        return F.linear(self.features(vectors), self.weight[classes], bias)


def fit_head(vectors: Tensor, labels: Tensor, classes: int, scored: int = 0) -> tuple[Head, Tensor]:
    """Return a linear head, and the first ``scored`` images' logits from fits that left one out."""
    features = vectors.float()
    mean = features.mean(0)
    present, targets, bias = torch.arange(classes), labels, None
    if labels.ndim == 1:
        present, columns = labels.unique(return_inverse=True)
        places = torch.stack([torch.arange(len(labels)), columns])
        targets = torch.sparse_coo_tensor(places, torch.ones(len(labels)), check_invariants=True)
    else:
        bias = ((labels.sum(0) + 0.5) / (len(labels) + 1)).logit()
    ridge = fit_ridge(F.normalize(features - mean), targets, centre=False, scored=scored)
    weight = torch.zeros(classes, len(mean)).index_copy_(0, present, ridge.weight)
    left_out = torch.zeros(scored, classes).index_copy_(1, present, ridge.left_out)
    return Head(mean, weight, bias=bias), left_out + (0 if bias is None else bias)


def _cost(logits: Tensor, labels: Tensor) -> float:
    return F.cross_entropy(logits / fit_temperature(logits, labels), labels).item()


@dataclass
class Committee:
    heads: list[Head]
    weights: Tensor
    """Each teacher's factor in the committee's logits. All are 0 if none beats the student."""
    accuracies: list[float | None]
    """Each teacher's, the frozen student's, then the committee's. None for one that trained on
    the images that could score it."""
    whitening: Tensor

    @property
    def shares(self) -> Tensor:
        return F.normalize(self.weights, p=1, dim=0)

    def concatenated(self, vectors: Sequence[Tensor]) -> Tensor:
        """Return unit vectors whose cosine is the weighted mean of the teachers' cosines."""
        trios = zip(self.heads, vectors, self.shares.sqrt(), strict=True)
        return torch.cat([share * head.features(own) for head, own, share in trios], dim=1)

    def targets(self, vectors: Sequence[Tensor]) -> Tensor:
        """Return what the student learns to predict, ``(images, WIDTH)``."""
        return F.normalize(self.concatenated(vectors) @ self.whitening)

    def logits(self, vectors: Sequence[Tensor]) -> Tensor:
        trios = zip(self.heads, vectors, self.weights, strict=True)
        return torch.stack([weight * head.logits(own) for head, own, weight in trios]).sum(0)

    def probabilities(self, vectors: Sequence[Tensor]) -> Tensor:
        logits = self.logits(vectors)
        return logits.softmax(1) if self.heads[0].bias is None else logits.sigmoid()

    def to(self, device: torch.device | str) -> "Committee":
        heads = [Head(**tree_map_only(Tensor, lambda t: t.to(device), vars(h))) for h in self.heads]
        return Committee(heads, self.weights.to(device), self.accuracies, self.whitening.to(device))


def _half_whitening(vectors: Tensor) -> Tensor:
    """Keep the principal components, each divided by the square root of its standard deviation.

    Fine differences then count for more than in the raw vectors, and noise is not blown up.
    """
    variances, axes = torch.linalg.eigh((vectors.T @ vectors).double())
    scales = variances.clamp(min=1e-4 * variances[-1].item() + 1e-12) ** -0.25
    kept = (axes * scales)[:, -WIDTH:].float()
    return F.pad(kept, (0, WIDTH - kept.shape[1]))


def _shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def _unseen(examples: Examples) -> tuple[Tensor, Tensor]:
    """Mark as many networks as can be judged together, and the images that none of them saw."""
    judged = torch.ones(len(examples.vectors), dtype=torch.bool)
    unseen = torch.ones(len(examples.labels), dtype=torch.bool)
    if (seen := examples.seen) is not None:
        for number in seen.sum(1).argsort(stable=True):
            left = unseen & ~seen[number]
            judged[number] = left.sum() >= min(_LEAST_UNSEEN, len(left) / 2)
            unseen = left if judged[number] else unseen
    return judged, unseen


def _sample(labels: Tensor, unseen: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return the rows on which to judge, the ``unseen`` ones first, and the classes to tell apart.

    Of too many classes, some are kept with all their images. A sample of the images would leave
    most classes with one, which no head that left it out can name.
    """
    rows, kept, most = _shuffled(len(labels)), torch.arange(classes), _MOST_FITTED
    if labels.ndim > 1:
        most = min(most, _MOST_SCORES // classes)
    elif min(len(rows), most) * classes > _MOST_SCORES:
        kept = labels[unseen].unique()
        kept = kept[_shuffled(len(kept))]
        images = labels.bincount()[kept].cumsum(0).clamp(max=most)
        kept = kept[images * torch.arange(1, len(kept) + 1) <= _MOST_SCORES].sort().values
        rows = rows[torch.isin(labels[rows], kept)]
    return rows[(~unseen[rows]).argsort(stable=True)][:most], kept


def _judging_logits(
    trial: Examples, unseen: Tensor, classes: int, heads: Sequence[Head | None]
) -> tuple[Tensor, Tensor]:
    """Return each network's logits for unseen images, and their labels.

    A network with no head here is scored on each image by a head that is fitted on the others.
    """
    rows, kept = _sample(trial.labels, unseen, classes)
    labels, scored = trial.labels[rows], int(unseen[rows].sum())
    labels = torch.searchsorted(kept, labels) if labels.ndim == 1 else labels
    logits = [
        head.logits(vectors[rows[:scored]], kept)
        if head
        else fit_head(vectors[rows], labels, len(kept), scored)[1]
        for head, vectors in zip(heads, trial.vectors, strict=True)
    ]
    return as_single_label(torch.stack(logits), labels[:scored])


def _weights(logits: Tensor, labels: Tensor, judged: Tensor) -> Tensor:
    """Weigh the teachers against the student, which comes last.

    Images that a network trained on flatter it. They can show that a teacher is worse than the
    student, but not how good it is.
    """
    *costs, students = (_cost(each, labels) for each in logits)
    better, weights = torch.tensor(costs) < students, torch.zeros(len(costs))
    if (proven := better & judged[:-1]).any():
        weights[proven] = fit_weights(logits[:-1][proven], labels)
        return weights
    return F.normalize((~judged[:-1] & (better | ~judged[-1])).float(), p=1, dim=0)


def fit_committee(
    train: Examples,
    held_out: Examples | None,
    classes: int,
    has_head: Sequence[bool],
    weighs: bool = True,
    other_classes: Examples | None = None,
) -> Committee:
    """Weigh the teachers. The last of each ``vectors`` is the student's, before it is trained.

    A teacher counts only if its likelihood is higher than the frozen student's, on images that it
    has not trained on. They come from ``held_out``, ``train`` or ``other_classes``: the first that
    can judge the most networks. Teachers that cannot be judged count equally, and only if no other
    does. With ``weighs=False``, all the teachers count equally.
    """
    rows = _shuffled(len(train.labels))[:_MOST_FITTED]
    fitted = [vectors[rows] for vectors in train.vectors]

    def head_of(vectors: Tensor, own: bool) -> Head:
        if not own:
            return fit_head(vectors, train.labels[rows], classes)[0]
        bias = None if train.labels.ndim == 1 else torch.zeros(classes)
        return Head(vectors[:, :-classes].float().mean(0), torch.empty(0), classes, bias)

    heads = [*map(head_of, fitted, has_head)]
    trials = filter(None, (held_out, train, other_classes))
    trial = max(trials, key=lambda each: int(_unseen(each)[0].sum()))
    judged, unseen = _unseen(trial)
    judges: list[Head | None] = [None] * len(fitted)
    if trial is held_out:
        judges = [*heads, head_of(fitted[-1], own=False)]
    elif trial is train:
        judges[:-1] = [head if head.own else None for head in heads]
    count = int(trial.labels.max()) + 1 if trial is other_classes else classes
    logits, labels = _judging_logits(trial, unseen, count, judges)
    weights = _weights(logits, labels, judged) if weighs else torch.ones(len(heads))
    together, is_known = logits[-1], judged[-1]
    if weights.any():
        together = (weights[:, None, None] * logits[:-1]).sum(0)
        is_known = judged[:-1][weights > 0].all()
    accuracies = [
        (each.argmax(1) == labels).double().mean().item() if known else None
        for each, known in zip((*logits, together), (*judged, is_known), strict=True)
    ]
    committee = Committee(heads, weights, accuracies, torch.empty(0))
    committee.whitening = _half_whitening(committee.concatenated(fitted[:-1]))
    return committee
