"""Online boosting of an embedding's members, on their similarities."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ensemble_plugins.core.checks import MAX_MEMBERS, check_count

_GENTLE_START, _GENTLE_RATE = 0.5, 0.06


def member_weights(members: int) -> Tensor:
    """Return each member's share of the ensemble similarity, shape ``(members,)``.

    >>> member_weights(3)
    tensor([0.1667, 0.3333, 0.5000])
    """
    check_count("members", members, MAX_MEMBERS)
    return torch.arange(1, members + 1) * 2 / (members * (members + 1))


def mix_in(ensemble: Tensor, member: Tensor, index: int) -> Tensor:
    """Return the running similarity after the member at 0-based ``index`` joins it."""
    return torch.lerp(ensemble, member, 2 / (index + 2))


def split_members(embeddings: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    if embeddings.ndim != 2 or embeddings.shape[1] != sum(sizes):
        raise ValueError(
            f"members of sizes {tuple(sizes)} need embeddings of shape (batch, {sum(sizes)}), "
            f"got {tuple(embeddings.shape)}"
        )
    return list(embeddings.split(list(sizes), dim=1))


def normalised_members(embeddings: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    return [F.normalize(part) for part in split_members(embeddings, sizes)]


def join_members(activations: Tensor, sizes: Sequence[int]) -> Tensor:
    """Return unit vectors whose inner product is the weighted sum of the members' cosines."""
    scales = member_weights(len(sizes)).sqrt().to(activations)
    members = normalised_members(activations, sizes)
    return torch.cat([member * scales[index] for index, member in enumerate(members)], dim=1)


def gentle_weights(summed_margins: Tensor, *, positive: bool) -> Tensor:
    """Return pair weights that follow the earlier members' summed margins z only slowly."""
    return torch.sigmoid(-_GENTLE_START - _GENTLE_RATE * summed_margins) * (1 if positive else 2)
