"""The members' share of a layer, their logits, and what a pass yields.

The classifier stays the stock layer. Member m's logits are M · W_m · x_m + b, whose mean is the
layer's own output, so a model is folded at all times.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ensemble_plugins.classification.ensemble.settings import Settings
from ensemble_plugins.core.objectives import log_mean_probability
from ensemble_plugins.core.partition import member_slices


def _entropy(logits: Tensor) -> Tensor:
    return torch.special.entr(logits.softmax(-1)).sum(-1)


@dataclass
class MemberOutputs:
    """What one forward pass of an ensemble yields."""

    logits: Tensor
    """The model's ordinary output, ``(batch, classes)``."""
    members: Tensor
    """Each member's logits, ``(members, batch, classes)``."""

    @property
    def entropy(self) -> Tensor:
        """The entropy of the members' mean prediction, in nats, ``(batch,)``."""
        return _entropy(log_mean_probability(self.members))

    @property
    def mutual_information(self) -> Tensor:
        """The part of the entropy that comes from members disagreeing, ``(batch,)``."""
        return (self.entropy - _entropy(self.members).mean(0)).clamp(min=0)


class Terms(NamedTuple):
    """All that the loss needs of a pass. From here on it reads no weight."""

    logits: Tensor
    members: Tensor
    windows: Tensor | None
    """Each window's logits, ``(members, batch, classes)``."""
    votes: Tensor | None
    """The distillation gate's share for each member, ``(batch, members)``."""
    gain: Tensor
    """The mean squared row norm of the classifier."""
    supervised: dict[str, Tensor]
    """By a layer's place, its member classifiers' logits, ``(members, batch, classes)``."""
    diversity: dict[str, Tensor]
    """By a layer's place, its plain diversity loss."""
    projected: list[Tensor]
    """The prediction of each teacher's vectors, ``(batch, width)``."""

    def of_images(self, kept: Tensor) -> "Terms":
        """Return the terms of the images in a mask. A diversity loss stays the whole batch's."""

        def rows(value: Tensor) -> Tensor:
            return value[:, kept] if value.ndim == 3 else value[kept] if value.ndim == 2 else value

        return tree_map_only(Tensor, rows, self)


def by_image(outputs: Any, batch: int) -> Any:
    """Give every tensor one row for each image, which is what ``nn.DataParallel`` can join."""

    def rows(value: Tensor) -> Tensor:
        if value.ndim == 0:
            return value.expand(batch)
        return value.transpose(0, 1) if value.ndim == 3 else value

    return tree_map_only(Tensor, rows, outputs)


def by_member(outputs: Any) -> Any:
    """Undo ``by_image``. The replicas' means are weighted by their numbers of images."""

    def joined(value: Tensor) -> Tensor:
        if value.ndim == 1:
            return value.mean()
        return value.transpose(0, 1).contiguous() if value.ndim == 3 else value

    return tree_map_only(Tensor, joined, outputs)


def slices(settings: Settings, width: int) -> list[slice]:
    return member_slices(width, settings.member_shares, settings.overlap)


def split(settings: Settings, values: list[Tensor]) -> list[Tensor]:
    """Return each member's part of a layer, given its one value or one for each branch."""
    if len(values) > 1:
        return values
    return [values[0][:, part] for part in slices(settings, values[0].shape[1])]


def deviations(settings: Settings, classifiers: Sequence[Any], hidden: Sequence[Tensor]) -> Tensor:
    """Return each member's logits minus their mean. Members share overlapping weights."""
    parts = []
    for classifier, inputs in zip(classifiers, hidden, strict=True):
        channels = torch.arange(inputs.shape[1], device=inputs.device)
        masks = torch.stack(
            [(channels >= s.start) & (channels < s.stop) for s in slices(settings, len(channels))]
        )
        scales = (len(masks) * masks / masks.sum(0) - 1).to(inputs.dtype)
        parts.append(F.linear(scales[:, None] * inputs.mean(2), classifier.weight.flatten(1)))
    return torch.stack(parts).mean(0)


def ensemble_logits(settings: Settings, stock: Tensor, members: Tensor) -> Tensor:
    """Return the model's output, which is the ``stock`` one whenever the ensemble folds."""
    if settings.objective == "mean_probabilities":
        return log_mean_probability(members).to(stock.dtype)
    return members.mean(0).to(stock.dtype) if settings.why_not_foldable else stock
