"""Making a classifier's confidence match how often it is right."""

import torch
import torch.nn.functional as F
from torch import Tensor

_WIDEST = 20


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the T for which ``logits / T`` give ``labels`` the highest likelihood.

    As in Platt scaling, a label is trusted a little less than fully, by 1 / (samples + 2).
    Otherwise a small set without a mistake would drive T to zero.
    """
    logits = logits.detach().double()
    doubt = 1 / (len(labels) + 2)
    targets = (1 - doubt) * F.one_hot(labels, logits.shape[1]) + doubt / logits.shape[1]
    log_temperature = logits.new_zeros((), requires_grad=True)
    optimiser = torch.optim.LBFGS([log_temperature], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = F.cross_entropy(logits / log_temperature.exp(), targets)
        value.backward()
        return value.detach()

    optimiser.step(loss)
    return log_temperature.exp().clamp(1 / _WIDEST, _WIDEST).item()
