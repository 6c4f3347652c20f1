"""Linear classifiers in closed form, by ridge regression on frozen features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ensemble_plugins.core.calibration import fit_temperature

_PENALTY = 0.5  # for features of about unit length
_SHARPNESS = 15  # regression scores lie between 0 and 1, and logits are about this much larger
_LEAST_SCORED, _MOST_SCORES = 512, 2**23


class Ridge(NamedTuple):
    weight: Tensor
    """``(classes, width)``."""
    left_out: Tensor
    """Each sample's scores from a fit on all the others, ``(samples, classes)``."""


def fit_ridge(
    features: Tensor,
    targets: Tensor,
    *,
    centre: bool = True,
    kept: float = 1.0,
    scored: int | None = None,
) -> Ridge:
    """Regress ``(samples, classes)`` targets, dense or sparse, on ``(samples, width)`` inputs.

    Args:
        centre: the weights then ignore the direction of the mean feature, so that the classifier
            needs no bias.
        kept: the fraction of the channels that the classifier will see at once, at random. The
            expected error is then the usual one, plus a penalty on each channel's share.
        scored: ``left_out`` has only this many of the first samples.
    """
    features, targets = features.to(torch.float64, copy=True), targets.double()
    noise = (1 / kept - 1) * torch.linalg.vector_norm(features, dim=0).square()
    if centre:
        direction = F.normalize(features.mean(0), dim=0)
        features.addr_(features @ direction, direction, alpha=-1)
    gram, mean = features.T @ features, targets.sum(0).to_dense() / len(features)
    penalty = _PENALTY * (gram.trace() / len(features)).clamp(min=1e-12) + noise
    inverse = torch.linalg.inv(gram + penalty.diag())
    weight = (targets.T @ features - torch.outer(mean, features.sum(0))) @ inverse
    features = features[:scored]
    leverage = (features @ inverse * features).sum(1, keepdim=True)
    own = _first_rows(targets, len(features)) - mean
    left_out = (features @ weight.T - leverage * own) / (1 - leverage)
    return Ridge(_SHARPNESS * weight.float(), _SHARPNESS * left_out.float())


def _first_rows(targets: Tensor, count: int) -> Tensor:
    return targets.index_select(0, torch.arange(count, device=targets.device)).to_dense()


def _fit_sigmoids(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the one factor, and each label's bias, under which ``scores`` fit best as logits."""
    targets = (targets * len(targets) + 0.5) / (len(targets) + 1)  # a label may never occur
    bias, log = targets.mean(0).logit().requires_grad_(), torch.zeros((), requires_grad=True)
    optimiser = torch.optim.LBFGS([bias, log], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = log.clamp(-5, 3).exp() * scores + bias
        value = F.binary_cross_entropy_with_logits(logits, targets) * targets.shape[1]
        value.backward()
        return value.detach()

    optimiser.step(loss)
    return log.detach().clamp(-5, 3).exp(), bias.detach()


def fit_classifier(
    members: Sequence[Tensor], targets: Tensor, *, kept: float = 1.0, multi_label: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the calibrated mean of one classifier for each member: its weight and its bias.

    ``kept`` is as for ``fit_ridge``. The calibration then also sees only that share of the
    channels, since a start that is too sure of itself would wreck the pretrained features.
    """
    scored = min(len(members[0]), max(_LEAST_SCORED, _MOST_SCORES // targets.shape[1]))
    fits = [fit_ridge(member, targets, kept=kept, scored=scored) for member in members]
    weight = torch.cat([fit.weight for fit in fits], dim=1) / len(fits)
    scores = torch.stack([fit.left_out for fit in fits]).mean(0)
    if kept < 1:
        features = torch.cat([member[:scored] for member in members], dim=1).float()
        draws = torch.rand(features.shape, generator=torch.Generator().manual_seed(0))
        scores += ((draws < kept) / kept - 1) * features @ weight.T
    truth = _first_rows(targets, scored).float()
    if multi_label:
        factor, bias = _fit_sigmoids(scores, truth)
        return factor * weight, bias
    return weight / fit_temperature(scores, truth.argmax(1)), weight.new_zeros(len(weight))
