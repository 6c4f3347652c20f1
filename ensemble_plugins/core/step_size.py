"""A range test for the learning rate: how far a network's weights can move in one step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

_CHANGE, _FIRST_TRY, _TRIES = 0.3, 1e-4, 4
_USUAL_WEIGHT, _LEAST_TURN = 0.1, 0.0035


def for_weights_of(network: nn.Module, step: float) -> float:
    """Return a range test's ``step``, raised where it is too small for the network's matrices.

    Adam's steps do not grow with a weight. Large matrices, as after pretraining with LAMB, hardly
    turn at a rate that the most sensitive layers set. And batch norm magnifies any change in a
    channel that the images leave nearly constant, which says nothing of what training can bear.
    """
    sizes = [p.detach().square().mean().sqrt() for p in network.parameters() if p.ndim > 1]
    size = torch.stack(sizes).median().item()
    norms = sum(isinstance(layer, _BatchNorm) for layer in network.modules())
    least = _LEAST_TURN * size if 2 * norms >= len(sizes) else 0
    return max(step * max(1, size / _USUAL_WEIGHT), least)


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
