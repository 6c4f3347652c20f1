"""The channels of an image at every scale, side by side on one canvas."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from ensemble_plugins.detection.acf.channels import CHANNELS, FACE, WINDOW, ChannelSampler
from ensemble_plugins.detection.acf.shapes import ASPECT

MAX_CELLS = 2_500_000
_BORDER = 6  # cells beyond the image, for the faces that its edge cuts
_ROUND = 16  # each new canvas size costs the convolutions a compilation


def _pack(sizes: list[tuple[int, int]], width: int) -> tuple[list[tuple[int, int]], int]:
    """Put rectangles, tallest first, on the first shelf with room. Return corners and height."""
    shelves: list[list[int]] = []
    corners, height = [], 0
    for rows, columns in sizes:
        shelf = next((shelf for shelf in shelves if shelf[1] + columns <= width), None)
        if shelf is None:
            shelves.append(shelf := [height, 0])
            height += rows
        corners.append((shelf[0], shelf[1]))
        shelf[1] += columns
    return corners, height


@lru_cache(maxsize=256)
def _resampling(new: int, old: int, pitch: float, device: torch.device) -> Tensor:
    """Return Lanczos weights, ``(new, old)``, for points ``pitch`` cells apart about the centre."""
    places = torch.arange((1 - new) / 2, new / 2, device=device) * pitch + (old - 1) / 2
    gaps = (places.clamp(0, old - 1)[:, None] - torch.arange(old, device=device)).abs()
    weights = torch.sinc(gaps) * torch.sinc(gaps / 3) * (gaps < 3)
    return weights / weights.sum(1, keepdim=True)


class Pyramid:
    """One pass of a network over ``canvas`` scores every window of every level.

    Of each ``exact_every`` levels, only the middle one is computed from the image. The others are
    resampled from its channels, as in Dollár and others' fast feature pyramids.

    Attributes:
        canvas: ``(1, 10, rows, columns)``.
        levels: the level of the window at each top-left corner, or -1 where a window would
            straddle two, ``(rows - 19, columns - 19)``.
    """

    def __init__(
        self, image: ChannelSampler, min_face: float, scales_per_octave: int, exact_every: int = 1
    ) -> None:
        largest = 1.2 * min(image.height, image.width / ASPECT)
        count = 1 + max(0, int(scales_per_octave * math.log2(largest / min_face)))
        cells = [min_face / FACE * 2 ** (level / scales_per_octave) for level in range(count)]
        sizes = [
            (self._length(image.height, cell), self._length(image.width, cell)) for cell in cells
        ]
        if math.prod(sizes[0]) > MAX_CELLS:
            raise ValueError(
                f"an image of {image.width} x {image.height} is too large to search for faces of "
                f"{min_face:g} px: scale it down, or raise model.test_cfg.min_face"
            )
        width = math.ceil(sizes[0][1] / _ROUND) * _ROUND
        corners, height = _pack(sizes, width)
        height = math.ceil(height / _ROUND) * _ROUND
        canvas = torch.zeros(1, height, width, CHANNELS, device=image.device)
        self.canvas = canvas.permute(0, 3, 1, 2)
        self.levels = torch.full((height - WINDOW + 1, width - WINDOW + 1), -1, device=image.device)
        x, y, origins = image.width / 2, image.height / 2, []
        exact: dict[int, Tensor] = {}
        for level, cell in enumerate(cells):
            (top, left), (rows, columns) = corners[level], sizes[level]
            source = min(level - level % exact_every + exact_every // 2, count - 1)
            if source not in exact:
                exact[source] = image.cut([[x, y, cells[source], 0]], *sizes[source])
            channels = exact[source]
            if source != level:
                down, across = (
                    _resampling(new, old, cell / cells[source], image.device)
                    for new, old in zip(sizes[level], sizes[source], strict=True)
                )
                channels = down @ channels @ across.T
            self.canvas[..., top : top + rows, left : left + columns] = channels
            rows, columns = rows - WINDOW, columns - WINDOW
            self.levels[top : top + rows + 1, left : left + columns + 1] = level
            origins.append((x - cell * (left + columns / 2), y - cell * (top + rows / 2), cell))
        self._origins = canvas.new_tensor(origins)

    @staticmethod
    def _length(pixels: int, cell: float) -> int:
        return max(WINDOW, round(pixels / cell) + 2 * _BORDER)

    def best(self, scores: Tensor, threshold: float, most: int) -> tuple[Tensor, Tensor]:
        """Return the row and column of the best windows above ``threshold``, best first."""
        rows, columns = ((scores > threshold) & (self.levels >= 0)).nonzero(as_tuple=True)
        order = scores[rows, columns].topk(min(most, len(rows))).indices
        return rows[order], columns[order]

    def faces(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the upright face that each window stands for, ``(windows, 5)``."""
        x, y, cell = self._origins[self.levels[rows, columns]].unbind(1)
        half = cell * FACE / 2
        return torch.stack([x + columns * cell, y + rows * cell, ASPECT * half, half, 0 * x], 1)

    def windows(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return the windows' channels, ``(windows, 10, 20, 20)``."""
        every = self.canvas[0].unfold(1, WINDOW, 1).unfold(2, WINDOW, 1)
        return every.permute(1, 2, 0, 3, 4)[rows, columns]
