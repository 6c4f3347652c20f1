"""A linear classifier as an ensemble of members, each of which reads some of its channels.

Member m's logits are M · W_m · x_m + b. Their mean is the layer's own output, however the
channels are dealt out, so the layer is stock at all times.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ensemble_plugins.core.diversity import at_least_float32
from ensemble_plugins.core.objectives import Criterion, member_loss
from ensemble_plugins.core.ranks import mean_over_ranks, world_size

_CHANNELS = 64
_CHANNEL_SIZE = 0.5  # about that of a pretrained network's pooled features
_CHANNELS_FOR_A_BIT = 9
_MOST_MEMBERS = 20  # with 32, each magnifies its channels so much that a ResNet-50 hardly settles


def auto_members(width: int, classes: int) -> int:
    """Return how many members a layer can carry: 64 channels each, and more for many classes.

    >>> auto_members(1024, 100), auto_members(1024, 10_000), auto_members(192, 2)
    (16, 8, 3)
    >>> auto_members(2048, 2), auto_members(64, 100)
    (20, 2)
    """
    channels = max(_CHANNELS, _CHANNELS_FOR_A_BIT * math.log2(classes))
    return min(max(2, int(width / channels)), width, _MOST_MEMBERS)


def draw_order(width: int, device: torch.device, *, shared: bool = False) -> Tensor:
    """Return a random order of the channels. If ``shared``, every rank calls and gets the same."""
    keys = torch.rand(width, device=device)
    return (mean_over_ranks(keys) if shared and world_size() > 1 else keys).argsort()


def member_products(
    features: Tensor, weight: Tensor, slices: Sequence[slice], order: Tensor | None = None
) -> Tensor:
    """Return M · W_m · x_m for each member, ``(members, batch, classes)``.

    This takes as many operations as the layer itself. Members that overlap share those weights.

    Args:
        features: ``(batch, width)``.
        weight: ``(classes, width)``.
        slices: each member's places in ``order``.
        order: the channels, by default in their own order.
    """
    width, device = features.shape[1], features.device
    sizes = [part.stop - part.start for part in slices]
    size = max(sizes)
    places = torch.arange(width, device=device)
    scales: Tensor | int = len(slices)
    if sum(sizes) == width == size * len(slices):
        places = places.view(len(slices), size)
    else:  # every member is padded to the widest, with channels that count for nothing
        starts = [min(part.start, width - size) for part in slices]
        owned = torch.stack([(places >= part.start) & (places < part.stop) for part in slices])
        places = torch.stack([places[start : start + size] for start in starts])
        scales = (len(slices) * owned / owned.sum(0)).gather(1, places).to(features.dtype)
    channels = (places if order is None else order[places]).flatten()
    parts = scales * features.index_select(1, channels).unflatten(1, places.shape)
    weights = weight.gather(1, channels.expand(len(weight), -1)).unflatten(1, places.shape)
    return at_least_float32(torch.bmm(parts.transpose(0, 1), weights.permute(1, 2, 0)))


def naming_loss(
    criterion: Criterion, features: Tensor, weight: Tensor, slices: Sequence[slice], labels: Tensor
) -> Tensor:
    """Return the loss of members, drawn anew, that each name the class of vectors of any length.

    While gradients are on, every rank must call it.
    """
    width = weight.shape[1]
    features = F.normalize(features) * (_CHANNEL_SIZE * width**0.5)
    order = draw_order(width, features.device, shared=torch.is_grad_enabled())
    logits = member_products(features, weight.to(features), slices, order)
    return member_loss(criterion, logits, labels.long()) if len(labels) else logits.sum()
