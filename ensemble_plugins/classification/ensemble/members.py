"""The members' share of a layer, their logits, and what a pass yields."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ensemble_plugins.classification.ensemble.settings import Settings
from ensemble_plugins.core.objectives import log_mean_probability
from ensemble_plugins.core.partition import member_slices
from ensemble_plugins.core.split_head import member_products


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
    """The mean squared row norm of the classifier, or 1 where no diversity loss needs it."""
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

    def restored(value: Tensor) -> Tensor:
        if value.ndim == 1:
            return value.mean()
        return value.transpose(0, 1).contiguous() if value.ndim == 3 else value

    return tree_map_only(Tensor, restored, outputs)


def slices(settings: Settings, width: int) -> list[slice]:
    return member_slices(width, settings.member_shares, settings.overlap)


def split(settings: Settings, values: list[Tensor], order: Tensor | None = None) -> list[Tensor]:
    """Return each member's part of a layer, given its one value or one for each branch."""
    if len(values) > 1:
        return values
    dealt = values[0] if order is None else values[0].index_select(1, order)
    return [dealt[:, part] for part in slices(settings, dealt.shape[1])]


def split_logits(
    settings: Settings,
    logits: Tensor,
    classifiers: Sequence[Any],
    hidden: Sequence[Tensor],
    order: Tensor | None,
) -> Tensor:
    """Return each member's logits, whose mean is the model's own ``logits``."""
    parts = slices(settings, hidden[0].shape[1])
    first, *others = (
        member_products(inputs.mean(2), layer.weight.flatten(1), parts, order)
        for layer, inputs in zip(classifiers, hidden, strict=True)
    )
    products = sum(others, first) / len(classifiers) if others else first
    return products.add_(logits - products.mean(0))  # in place, since they may be large


def ensemble_logits(settings: Settings, stock: Tensor, members: Tensor) -> Tensor:
    """Return the model's output, which is the ``stock`` one whenever the ensemble folds."""
    if settings.objective == "mean_probabilities":
        return log_mean_probability(members).to(stock.dtype)
    return members.mean(0).to(stock.dtype) if settings.why_not_foldable else stock
