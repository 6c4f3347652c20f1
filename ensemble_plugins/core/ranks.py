"""Values that all ranks make together, such as the batch of a loss that is no mean over images."""

from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def mean_over_ranks(values: Tensor) -> Tensor:
    """Return the mean of all ranks' ``values``, with the gradient of this rank's."""
    mean = (values.detach() / world_size()).contiguous()
    dist.all_reduce(mean)
    return mean + (values - values.detach())


def gather_batch(rows: Tensor) -> Tensor:
    """Return all ranks' ``rows``, of equal shape, in the order of the ranks.

    Only this rank's rows have a gradient. It is scaled to undo DDP's averaging.
    """
    if world_size() == 1:
        return rows
    parts = [torch.empty_like(rows) for _ in range(world_size())]
    dist.all_gather(parts, rows.detach().contiguous())
    parts[dist.get_rank()] = rows.detach() + world_size() * (rows - rows.detach())
    return torch.cat(parts)


def from_all_ranks(value: T) -> list[T]:
    """Return each rank's ``value``, in the order of the ranks."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values
