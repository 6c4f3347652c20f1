"""Losses that make members differ. Each is a mean over the batch and over pairs of members."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PROBABILITY_FLOOR = 1e-3


def at_least_float32(values: Tensor) -> Tensor:
    """Squares and exponentials overflow half precision."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _mean_over_pairs(values: Tensor) -> Tensor:
    """Return the mean of ``values[m] * values[n]`` over m ≠ n and all later dimensions."""
    members = len(values)
    earlier = values.cumsum(0)[:-1]  # not (Σv)² - Σv², which cancels when one member dominates
    return (values[1:] * earlier).sum(0).mean() / max(1, members * (members - 1) // 2)


def activation_loss(members: Sequence[Tensor], *, per_dimension: bool = True) -> Tensor:
    """Return the mean over pairs of ‖x_m‖² · ‖x_n‖², for members of shape ``(batch, ...)``.

    ``per_dimension`` divides each term by d_m · d_n, which removes the width.

    >>> activation_loss([torch.full((1, 2), 1.0), torch.full((1, 3), 2.0)], per_dimension=False)
    tensor(24.)
    """
    squares = [at_least_float32(member).flatten(1).square() for member in members]
    return _mean_over_pairs(
        torch.stack([s.mean(1) if per_dimension else s.sum(1) for s in squares])
    )


def disagreement_loss(logits: Tensor) -> Tensor:
    """Return DivLoss, minus the mean cross-entropy between members: ``(members, batch, classes)``.

    The published form is unbounded below. Here a thousandth of the uniform distribution is mixed
    into the predicting member's, so the loss cannot fall under -log(1000 · classes).
    """
    members, _, classes = logits.shape
    probabilities = at_least_float32(logits).softmax(2)
    logs = ((1 - _PROBABILITY_FLOOR) * probabilities + _PROBABILITY_FLOOR / classes).log()
    others = logs.sum(0) - logs
    return (probabilities * others).sum((0, 2)).mean() / max(1, members * (members - 1))


def correlation_loss(logits: Tensor, *, absolute: bool = False) -> Tensor:
    """Return the mean over classes of Σ_{m≠n} (p_m - p)(p_n - p), where p is the ensemble's.

    ``logits`` is ``(members, batch, classes)``. ``absolute`` takes each product's size.
    """
    logits = at_least_float32(logits)
    deviations = logits.softmax(2) - logits.mean(0).softmax(1)
    pairs = len(logits) * (len(logits) - 1)
    return pairs * _mean_over_pairs(deviations.abs() if absolute else deviations)


def reverse_gradient(values: Tensor) -> Tensor:
    return 2 * values.detach() - values


class Adversaries(nn.Module):
    """One regressor for each pair of members, which tries to predict one from the other.

    Minimising the result trains the regressors to succeed, and the members to defeat them.
    Rows have unit norm and biases at most unit norm by construction, in place of the published
    penalties and their weight.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.pairs = list(combinations(range(len(sizes)), 2))
        self.hidden = nn.ModuleList(nn.Linear(sizes[n], sizes[m]) for m, n in self.pairs)
        self.output = nn.ModuleList(nn.Linear(sizes[m], sizes[m]) for m, _ in self.pairs)

    def _regressors(self, layers: nn.ModuleList, side: int, member: int) -> list[Any]:
        """Return the layers of the pairs that have ``member`` on the given side, 0 or 1."""
        pairs = zip(self.pairs, layers, strict=True)
        return [layer for pair, layer in pairs if pair[side] == member]

    def forward(self, members: Sequence[Tensor]) -> Tensor:
        """Return the mean over pairs of -‖x_m ⊙ g(x_n)‖² / d_m, for ``(batch, d)`` members."""
        members = [reverse_gradient(at_least_float32(member)) for member in members]
        total, sizes = 0 * members[0].sum(), [member.shape[1] for member in members]
        # The pairs that read one member share a product, as do those that predict one, so the
        # number of operations grows with the members and not with their pairs.
        with torch.autocast(total.device.type, enabled=False):
            read = {}
            for n in range(1, len(members)):
                weight = torch.cat([layer.weight for layer in self._regressors(self.hidden, 1, n)])
                read[n] = F.linear(members[n], F.normalize(weight).to(total)).split(sizes[:n], 1)
            for m, member in enumerate(members[:-1]):
                first, second = (
                    self._regressors(part, 0, m) for part in (self.hidden, self.output)
                )
                hidden = torch.stack([read[n][m] for n in range(m + 1, len(members))])
                hidden = (hidden + _biases(first).to(total)).relu()
                weight = F.normalize(torch.stack([layer.weight for layer in second]), dim=2)
                guesses = torch.baddbmm(_biases(second).to(total), hidden, weight.mT.to(total))
                total = total - (member * guesses).square().sum() / member.numel()
        return total / max(1, len(self.pairs))


def _biases(layers: Sequence[nn.Linear]) -> Tensor:
    """Return the layers' biases, each of at most unit norm, ``(layers, 1, width)``."""
    return F.normalize(torch.stack([layer.bias for layer in layers]), eps=1)[:, None]
