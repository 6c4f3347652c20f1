"""Linear classifiers in closed form, by ridge regression on frozen features."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ensemble_plugins.core.calibration import fit_temperature

_PENALTY = 0.5  # for features of about unit length
_SHARPNESS = 15  # regression scores lie between 0 and 1, and logits are about this much larger


class Ridge(NamedTuple):
    weight: Tensor
    """``(classes, width)``."""
    left_out: Tensor
    """Each sample's scores from a fit on all the others, ``(samples, classes)``."""


def fit_ridge(features: Tensor, targets: Tensor, *, centre: bool = True) -> Ridge:
    """Regress ``(samples, classes)`` targets on ``(samples, width)`` features.

    With ``centre`` the weights ignore the direction of the mean feature, so that the classifier
    needs no bias.
    """
    features, targets = features.double(), targets.double() - targets.double().mean(0)
    if centre:
        direction = F.normalize(features.mean(0), dim=0)
        features = features - torch.outer(features @ direction, direction)
    gram = features.T @ features
    penalty = _PENALTY * (gram.trace() / len(features)).clamp(min=1e-12)
    solved = torch.linalg.solve(gram + penalty * torch.eye(len(gram)).to(gram), features.T)
    weight, leverage = solved @ targets, (features * solved.T).sum(1, keepdim=True)
    left_out = (features @ weight - leverage * targets) / (1 - leverage)
    return Ridge(_SHARPNESS * weight.T.float(), _SHARPNESS * left_out.float())


def fit_members(members: list[Tensor], targets: Tensor) -> Tensor:
    """Return the calibrated mean of one classifier for each member, ``(classes, total width)``."""
    fits = [fit_ridge(member, targets) for member in members]
    left_out = torch.stack([fit.left_out for fit in fits]).mean(0)
    temperature = fit_temperature(left_out, targets.argmax(1))
    return torch.cat([fit.weight for fit in fits], dim=1) / (len(fits) * temperature)
