"""Boosting by weights, for the losses that have one term for each pair or triplet."""

from typing import Any

import torch
from pytorch_metric_learning.losses import ContrastiveLoss, TripletMarginLoss
from torch import Tensor

from ensemble_plugins.core.boosting import gentle_weights
from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.retrieval.losses.pair_losses import (
    BinomialDevianceLoss,
    SquaredContrastiveLoss,
)

WEIGHTINGS = ("auto", "sigmoid", "gentle", "derivative", "gradient", "none")


def choose_weighting(loss: Any, weighting: str) -> str:
    """Resolve ``"auto"``, and refuse a rule that is not defined for ``loss``."""
    check_choice("weighting", weighting, WEIGHTINGS)
    allowed = ["gradient", "none"]
    if isinstance(loss, BinomialDevianceLoss):
        allowed = ["sigmoid", "gentle", "derivative", *allowed]
    elif isinstance(loss, ContrastiveLoss | SquaredContrastiveLoss | TripletMarginLoss):
        allowed = ["derivative", *allowed]
    if weighting not in ("auto", *allowed):
        raise ValueError(
            f"weighting={weighting!r} is not defined for {type(loss).__name__}: "
            f"choose from {', '.join(allowed)}"
        )
    return allowed[0] if weighting == "auto" else weighting


def term_weights(
    loss: Any, weighting: str, term: dict[str, Any], summed: Tensor, seen: int
) -> Tensor:
    """Return the next member's weight for each pair or triplet.

    Args:
        term: one entry of PML's loss dictionary, computed at the running ensemble similarity.
        summed: the sum of the similarity matrices of the ``seen`` earlier members.
    """
    values, positive = term["losses"], term["reduction_type"] == "pos_pair"
    if weighting == "gentle":
        margins = seen * loss.margins(summed[term["indices"]] / seen, positive=positive)
        return gentle_weights(margins, positive=positive)
    # The derivative of each of these losses is a function of its value.
    if isinstance(loss, BinomialDevianceLoss) or getattr(loss, "smooth_loss", False):
        sigmoid = -torch.expm1(-values)
        in_similarity = weighting == "derivative" and isinstance(loss, BinomialDevianceLoss)
        return sigmoid * abs(loss.slope(positive=positive)) if in_similarity else sigmoid
    if isinstance(loss, SquaredContrastiveLoss) and positive:
        return 2 * values.sqrt()
    return (values > 0).to(values.dtype)
