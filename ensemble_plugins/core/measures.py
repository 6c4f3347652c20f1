"""Measures of an ensemble's quality and cost, and of how alike its members are."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def count_flops(network: nn.Module, inputs: Tensor) -> int:
    """Return the operations of a pass, with two for each multiply-add.

    >>> count_flops(nn.Linear(3, 5), torch.zeros(1, 3))
    30
    """
    # torch's counter does not know the fused attention that a CPU runs.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network(inputs)
    return counter.get_total_flops()


def by_luck(rate: float, trials: int) -> float:
    """Return the highest score that guesses which succeed at ``rate`` commonly reach.

    >>> by_luck(0.5, 100)
    0.6
    """
    return rate + 2 * (rate * (1 - rate) / trials) ** 0.5


def mean_correlation(variables: Tensor) -> float:
    """Return the mean absolute correlation between different rows. A constant row counts as 0.

    >>> round(mean_correlation(torch.tensor([[1.0, 2.0, 3.0], [6.0, 4.0, 2.0]])), 4)
    1.0
    """
    count = len(variables)
    unit = F.normalize(variables - variables.mean(1, keepdim=True))
    correlations = (unit @ unit.T).abs().fill_diagonal_(0)
    return correlations.sum().item() / max(1, count * (count - 1))


def calibration_bins(logits: Tensor, labels: Tensor, bins: int = 15) -> Tensor:
    """Return the share of samples, mean confidence and accuracy of each used bin, ``(3, n)``."""
    confidence, predicted = logits.softmax(1).max(1)
    which = (confidence * bins).long().clamp(0, bins - 1)
    values = torch.stack([torch.ones_like(confidence), confidence, predicted == labels])
    sums = values.new_zeros(3, bins).index_add(1, which, values)
    sums = sums[:, sums[0] > 0]
    return torch.cat([sums[:1] / len(labels), sums[1:] / sums[0]])


def agreement(members: Tensor) -> Tensor:
    """Return how often each two members pick the same class, from their logits.

    >>> agreement(torch.tensor([[[1.0, 0.0], [1.0, 0.0]], [[1.0, 0.0], [0.0, 1.0]]])).tolist()
    [[1.0, 0.5], [0.5, 1.0]]
    """
    votes = members.argmax(2)
    return (votes[:, None] == votes).double().mean(2)


def calibration_error(bins: Tensor) -> Tensor:
    """Return the mean gap between confidence and accuracy, from ``calibration_bins``."""
    share, confidence, accuracy = bins
    return (share * (confidence - accuracy).abs()).sum()


def classifier_measures(logits: Tensor, members: Tensor, labels: Tensor) -> dict[str, float]:
    """Score ``(samples, classes)`` logits and ``(members, samples, classes)`` member logits."""
    measures = {
        "accuracy": (logits.argmax(1) == labels).double().mean(),
        "nll": F.cross_entropy(logits, labels),
        "calibration_error": calibration_error(calibration_bins(logits, labels)),
    }
    count = len(members)
    if count == 1:
        return {name: value.item() for name, value in measures.items()}
    right = (members.argmax(2) == labels).double()
    measures |= {
        "ensemble_accuracy": (members.mean(0).argmax(1) == labels).double().mean(),
        "member_accuracy": right.mean(),
        "oracle_accuracy": right.amax(0).mean(),
        "disagreement": (1 - agreement(members)).mean() * count / (count - 1),
    }
    correlation = mean_correlation(members.softmax(2).flatten(1))
    return {name: value.item() for name, value in measures.items()} | {"correlation": correlation}
