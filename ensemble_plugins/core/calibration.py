"""Making a classifier's confidence match how often it is right."""

import math

import torch.nn.functional as F
from torch import Tensor

_WIDEST = 20


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the T for which ``logits / T`` give ``labels`` the highest likelihood.

    As in Platt scaling, a label is trusted a little less than fully, by 1 / (samples + 2).
    Otherwise a small set without a mistake would drive T to zero.
    """
    logits = logits.double()
    doubt = 1 / (len(labels) + 2)
    targets = (1 - doubt) * F.one_hot(labels, logits.shape[1]) + doubt / logits.shape[1]
    low, high = -math.log(_WIDEST), math.log(_WIDEST)
    for _ in range(40):  # the loss is convex in 1 / T, so the sign of its slope says where to go
        middle = (low + high) / 2
        slope = (((logits / math.exp(middle)).softmax(1) - targets) * logits).sum()
        low, high = (middle, high) if slope > 0 else (low, middle)
    return math.exp(low)
