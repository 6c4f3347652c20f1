"""Which channels or positions of a layer belong to which member."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ensemble_plugins.core.checks import MAX_MEMBERS, check_count


def split_sizes(width: int, shares: Sequence[float]) -> tuple[int, ...]:
    """Cut ``width`` channels into parts proportional to ``shares``.

    >>> split_sizes(512, [1, 2, 3])
    (85, 171, 256)
    """
    check_count("members", len(shares), MAX_MEMBERS)
    if min(shares) <= 0:
        raise ValueError(f"every member's share must be positive, got {tuple(shares)}")
    ends = [round(width * end / sum(shares)) for end in accumulate(shares)]
    sizes = tuple(end - start for start, end in zip([0, *ends], ends, strict=False))
    if min(sizes) < 1:
        raise ValueError(
            f"{width} channels are too few for {len(shares)} members: use fewer members"
        )
    return sizes


def member_slices(width: int, shares: Sequence[float], overlap: float = 0.0) -> list[slice]:
    """Return each member's channels. ``overlap`` widens a group by that share of its size.

    >>> member_slices(8, [1, 1], overlap=0.5)
    [slice(0, 6, None), slice(2, 8, None)]
    """
    sizes = split_sizes(width, shares)
    slices = []
    for size, end in zip(sizes, accumulate(sizes), strict=True):
        widened = min(width, round(size * (1 + overlap)))
        start = min(max(0, end - size - (widened - size) // 2), width - widened)
        slices.append(slice(start, start + widened))
    return slices


def random_windows(
    count: int, rows: int, columns: int, side: float, device: torch.device | None = None
) -> Tensor:
    """Return ``(count, rows, columns)`` masks of one window each, ``side`` of the map across.

    >>> random_windows(2, 4, 6, side=0.5).sum((1, 2))
    tensor([6, 6])
    """

    def spans(length: int) -> Tensor:
        size = max(1, round(side * length))
        starts = torch.randint(length - size + 1, (count, 1), device=device)
        offsets = torch.arange(length, device=device) - starts
        return (offsets >= 0) & (offsets < size)

    return spans(rows)[:, :, None] & spans(columns)[:, None, :]


def covered_spans(share: Any, shape: Any, place: Any) -> list[tuple[Any, Any]]:
    """Return where a rectangle starts and ends along each side of a box, in fractions of it.

    The rectangle has ``share`` of the box's area. ``shape`` and the two values of ``place`` are
    draws from 0 to 1, as numbers or tensors. Every form of random erasing is placed by this.

    >>> covered_spans(0.25, 0.5, (0, 1))
    [(0.0, 0.5), (0.5, 1.0)]
    """
    pairs = zip(place, (share**shape, share ** (1 - shape)), strict=True)
    return [(draw * (1 - side), draw * (1 - side) + side) for draw, side in pairs]
