"""A range test for the learning rate: how far a network's weights can move in one step."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ensemble_plugins.core.batches import labelled_batches
from ensemble_plugins.core.checks import check_weight
from ensemble_plugins.core.objectives import is_labelled
from ensemble_plugins.core.ranks import from_all_ranks

IMAGES, _LEAST_RATE = 48, 1e-6
_CHANGE, _FIRST_TRY, _TRIES = 0.3, 1e-4, 4
_USUAL_WEIGHT, _LEAST_TURN = 0.1, 0.0035


def for_weights_of(network: nn.Module, weights: Iterable[Tensor], step: float) -> float:
    """Return a range test's ``step``, raised where it is too small for the network's matrices.

    Adam's steps do not grow with a weight. Large matrices, as after pretraining with LAMB, hardly
    turn at a rate that the most sensitive layers set. And batch norm magnifies any change in a
    channel that the images leave nearly constant, which says nothing of what training can bear.
    """
    sizes = [p.detach().square().mean().sqrt() for p in weights if p.ndim > 1]
    size = torch.stack(sizes).median().item()
    norms = sum(isinstance(layer, _BatchNorm) for layer in network.modules())
    least = _LEAST_TURN * size if 2 * norms >= len(sizes) else 0
    return max(step * max(1, size / _USUAL_WEIGHT), least)


def tolerated_step(gradients: Mapping[Tensor, Tensor], features: Callable[[], Tensor]) -> float:
    """Return the size of an Adam step, on each weight's gradient, that changes ``features`` by 30%.

    Adam's first step moves every weight by its learning rate, against the gradient's sign. The
    features are ``(samples, width)``, of other images than the gradients. The weights are put back.
    """
    moved = [(p, p.detach().clone(), g.sign()) for p, g in gradients.items()]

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


def _first_labelled(data: Iterable[Any]) -> tuple[Tensor, Tensor]:
    rows: list[tuple[Tensor, Tensor]] = []
    for images, labels, _ in labelled_batches(data):
        rows += zip(images[known := is_labelled(labels)], labels[known], strict=True)
        if len(rows) >= IMAGES:
            break
    if not rows:
        raise ValueError("a range test needs labelled images, and got none")
    images, labels = map(torch.stack, zip(*(rows * 4)[: max(4, len(rows))][:IMAGES], strict=True))
    return images, labels


@torch.enable_grad()
def find_learning_rate(
    model: nn.Module, batches: Iterable[Any], *, factor: float = 2.5, most: float = 1e-2
) -> float:
    """Return a learning rate for fine-tuning with Adam or AdamW, from a range test on 48 images.

    The test finds the step that changes the pretrained features by 30%. It works on a copy of
    the model. Give new layers twice the rate, and at least 1e-3.

    Args:
        model: a timm model, wrapped or not, a ``MultiDepthTrunk``, or any module that gives
            features. Its frozen weights stay out of the test.
        batches: a data set or a loader of normalised images and labels, in random order. Under
            DDP every rank must call this, and all get the first one's rate.
        factor: the rate, as a multiple of that step. 1.75 suits an embedding.
        most: the highest rate to return.
    """
    check_weight("factor", factor)
    check_weight("most", most)
    if not most:
        raise ValueError("most is the highest learning rate, and must be above 0")
    network: Any = getattr(model, "module", model)
    network = copy.deepcopy(network.backbone if hasattr(network, "widths") else network).eval()
    if not (trained := [p for p in network.parameters() if p.requires_grad]):
        raise ValueError("a range test needs weights that train, and all are frozen")
    for layer in network.modules():
        layer.training = isinstance(layer, _BatchNorm)
    images, labels = (each.to(trained[0].device) for each in _first_labelled(batches))

    def features(batch: Tensor) -> Tensor:
        if hasattr(network, "forward_head"):
            return network.forward_head(network.forward_features(batch), pre_logits=True).flatten(1)
        return network(batch).flatten(1)

    with torch.autocast(images.device.type, enabled=False):
        hidden, is_rows = features(images[::2]), labels.ndim > 1
        targets = labels[::2].to(hidden) if is_rows else labels[::2].long()
        shape = labels.shape[1] if is_rows else max(2, int(labels.max()) + 1), hidden.shape[1]
        head = 0.01 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
        loss = F.cross_entropy(F.linear(hidden, head.to(hidden)), targets)
        gradients = torch.autograd.grad(loss, trained, allow_unused=True)
        moved = {p: g for p, g in zip(trained, gradients, strict=True) if g is not None}
        step = tolerated_step(moved, lambda: features(images[1::2]))
    rate = min(max(factor * for_weights_of(network, moved, step), _LEAST_RATE), most)
    return float(f"{from_all_ranks(rate)[0]:.2g}")
