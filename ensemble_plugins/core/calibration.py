"""Making a classifier's confidence match how often it is right."""

import torch
import torch.nn.functional as F
from torch import Tensor

_WIDEST = 20


def fit_weights(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the positive factors under which the sum of several models' logits fits best.

    ``logits`` is ``(models, samples, classes)``. As in Platt scaling, the labels are smoothed by
    1 / (samples + 2), or a small set without a mistake would drive the factors to infinity. With
    few samples, a prior also keeps the factors near one another.
    """
    logits = logits.detach().double()
    logs = logits.new_zeros(len(logits), requires_grad=True)
    optimiser = torch.optim.LBFGS([logs], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        joined = (logs.clamp(-20, 20).exp()[:, None, None] * logits).mean(0)
        value = F.cross_entropy(joined, labels, label_smoothing=1 / (len(labels) + 2))
        value = value + (logs - logs.mean()).square().sum() / len(labels)
        value.backward()
        return value.detach()

    optimiser.step(loss)
    return (logs.detach().exp().clamp(1 / _WIDEST, _WIDEST) / len(logits)).float()


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the T for which ``logits / T`` give ``labels`` the highest likelihood."""
    return 1 / fit_weights(logits[None], labels).item()
