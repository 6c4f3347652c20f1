"""The size of a network's images: one side, or a height and a width."""

import math
from collections.abc import Sequence

from ensemble_plugins.core.checks import check_count

Size = int | Sequence[int]
LARGEST = 4096


def check_size(name: str, size: Size) -> None:
    """Refuse anything but one or two whole numbers of pixels."""
    for side in size if isinstance(size, list | tuple) and len(size) == 2 else [size]:
        check_count(f"{name}, one side or a height and a width,", side, LARGEST)


def check_crop_share(name: str, share: object) -> None:
    """Refuse an absurd centre crop: an image is first resized to its size over ``share``."""
    if not isinstance(share, int | float) or not 0.1 <= share <= 4:
        raise ValueError(f"{name} must be a number from 0.1 to 4, got {share!r}")


def height_and_width(size: Size) -> tuple[int, int]:
    """Return both sides.

    >>> height_and_width(32), height_and_width([256, 128])
    ((32, 32), (256, 128))
    """
    height, width = size if isinstance(size, Sequence) else (size, size)
    return height, width


def as_size(height: int, width: int) -> int | tuple[int, int]:
    """Return the form in which a size is stored and compared, which is one side for a square."""
    return height if height == width else (height, width)


def mean_side(size: Size) -> int:
    """Return the side of a square with the same area."""
    return round(math.sqrt(math.prod(height_and_width(size))))


def scaled_to(size: Size, side: int) -> int | tuple[int, int]:
    """Return a size of the same shape, whose ``mean_side`` is about ``side``.

    >>> scaled_to(64, 160), scaled_to((128, 32), 160)
    (160, (320, 80))
    """
    return as_size(*(round(each * side / mean_side(size)) for each in height_and_width(size)))
