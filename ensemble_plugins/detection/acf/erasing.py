"""Random erasing on windows of channels, so that every step can draw new rectangles."""

import torch
from torch import Tensor

from ensemble_plugins.core.partition import covered_spans
from ensemble_plugins.detection.acf.channels import CELL, FACE, WINDOW, ChannelSampler
from ensemble_plugins.detection.acf.shapes import ASPECT


def noise_windows(count: int = 64) -> Tensor:
    """Return the channels of uniform pixel noise, as faces of 40 to 240 px would show it."""
    generator = torch.Generator().manual_seed(0)
    noise = ChannelSampler(torch.randint(256, (3, 512, 512), generator=generator))
    cells = torch.linspace(2 / 3 * CELL, 4 * CELL, count).tolist()
    return noise.cut([[256, 256, cell, cell] for cell in cells], WINDOW, WINDOW).bfloat16()


def erase(windows: Tensor, fillings: Tensor, chance: float) -> Tensor:
    """Replace a rectangle, a tenth to a half of the face's box, in a share of the windows."""
    lot, share, shape, *place = torch.rand(5, len(windows), 1)
    start, end = map(torch.stack, zip(*covered_spans(0.1 + 0.4 * share, shape, place), strict=True))
    cells = torch.arange(WINDOW) - (WINDOW - 1) / 2
    in_box = torch.stack([cells / FACE, cells / (ASPECT * FACE)])[:, None] + 0.5
    rows, columns = (start <= in_box) & (in_box < end) & (lot < chance)
    filling = fillings[torch.randint(len(fillings), (len(windows),))]
    return torch.where(rows[:, None, :, None] & columns[:, None, None], filling, windows)
