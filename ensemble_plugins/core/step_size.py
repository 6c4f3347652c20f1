"""A range test for the learning rate: how far a network's weights can move in one step."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

_CHANGE, _FIRST_TRY, _TRIES = 0.3, 1e-4, 4
_USUAL_WEIGHT = 0.1


def stiffness(parameters: Iterable[Tensor]) -> float:
    """Return the factor, at least 1, by which a network with large weights needs a higher rate.

    Adam's steps do not grow with a weight. Where the matrices are large, as after pretraining with
    LAMB, they hardly turn at a rate that the most sensitive layers set.

    >>> stiffness([torch.full((2, 2), 0.03)]), round(stiffness([torch.full((2, 2), 0.25)]), 3)
    (1.0, 2.5)
    """
    sizes = [p.detach().square().mean().sqrt() for p in parameters if p.ndim > 1]
    return max(1.0, torch.stack(sizes).median().item() / _USUAL_WEIGHT)


def tolerated_step(
    parameters: Sequence[Tensor], loss: Tensor, features: Callable[[], Tensor]
) -> float:
    """Return the size of an Adam step on ``loss`` that changes ``features()`` by 30%.

    Adam's first step moves every weight by its learning rate, against the gradient's sign. The
    features are ``(samples, width)``, of other images than the loss. The weights are put back.
    """
    gradients = torch.autograd.grad(loss, list(parameters), allow_unused=True)
    moved = [
        (p, p.detach().clone(), g.sign())
        for p, g in zip(parameters, gradients, strict=True)
        if g is not None
    ]

    def centred() -> Tensor:
        values = features()
        return values - values.mean(0)

    with torch.no_grad():
        before, step = centred(), _FIRST_TRY
        for _ in range(_TRIES):
            for parameter, start, sign in moved:
                parameter.copy_(start - step * sign)
            change = ((centred() - before).norm() / before.norm()).nan_to_num(1).item()
            step *= _CHANGE / min(max(change, 0.01), 3)
        for parameter, start, _ in moved:
            parameter.copy_(start)
    return step
