"""Aggregate channel features (ACF): colour, gradient magnitude and six orientations, by cell."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

CELL = 4
"""The side of a cell, in pixels."""
CHANNELS, ORIENTATIONS = 10, 6
WINDOW, FACE = 20, 15
"""The side of a window, and the height of the face at its centre, in cells."""

_BGR_TO_XYZ = (
    (0.180423, 0.357580, 0.412453),
    (0.072169, 0.715160, 0.212671),
    (0.950227, 0.119193, 0.019334),
)
_FAINT_GRADIENT = 1.0  # in L, for each pixel: normalising must not blow up noise below it
# The usual level and spread of each channel in photographs.
_MEAN = (60.0, 10.0, 10.0, 0.6) + (0.1,) * ORIENTATIONS
_DEVIATION = (25.0, 15.0, 15.0, 0.3) + (0.15,) * ORIENTATIONS


def to_luv(image: Tensor) -> Tensor:
    """Convert ``(3, height, width)`` BGR from 0 to 255 to CIE LUV. ACF leaves the gamma in."""
    matrix = torch.tensor(_BGR_TO_XYZ, device=image.device) / 255
    x, y, z = (matrix @ image.flatten(1).float()).view(image.shape)
    root = (y.clamp(min=0.008856).log() / 3).exp()  # several times as fast as pow
    light = torch.minimum(116 * root - 16, 903.3 * y)
    scale = (x + 15 * y + 3 * z + 1e-9).reciprocal()
    u, v = 4 * x * scale - 0.197840, 9 * y * scale - 0.468336
    return torch.stack([light, 13 * light * u, 13 * light * v])


def _smooth(maps: Tensor) -> Tensor:
    """Apply the triangle filter of radius 1, which takes one value off each edge."""
    for _ in range(2):
        maps = maps[..., 1:, :] + maps[..., :-1, :]
        maps = maps[..., 1:] + maps[..., :-1]
    return maps.mul_(1 / 16)


def gradient_histograms(light: Tensor) -> Tensor:
    """Return each cell's mean gradient magnitude by orientation, ``(n, 6, rows, columns)``.

    ``light`` is ``(n, 4 * rows + 4, 4 * columns + 4)``: smoothing and differences each take a
    pixel off every edge. A pixel votes for its two nearest orientations.
    """
    light = _smooth(light)
    across = light[:, 1:-1, 2:] - light[:, 1:-1, :-2]
    down = light[:, 2:, 1:-1] - light[:, :-2, 1:-1]
    magnitude = (across * across).addcmul_(down, down).sqrt_()
    # From 0 to 6, with 3 for a gradient along x. The last bin is the first one again.
    position = down.div_(across.add_(1e-20)).atan_().mul_(ORIENTATIONS / math.pi).add_(3)
    lower = position.floor().clamp_(0, ORIENTATIONS - 1)
    upper_votes = position.sub_(lower).mul_(magnitude)
    count, rows, columns = len(light), magnitude.shape[1] // CELL, magnitude.shape[2] // CELL
    row, column = (torch.arange(CELL * n, device=light.device) // CELL for n in (rows, columns))
    # Every orientation of a cell lies together, and both sums go through one pass of the indices.
    cell = (row[:, None] * (columns * ORIENTATIONS)).int() + (column * ORIENTATIONS).int()
    index = lower.int().add_(cell).long().flatten(1)
    sums = light.new_zeros(count, rows * columns * ORIENTATIONS, dtype=torch.complex64)
    sums.scatter_add_(1, index, torch.complex(magnitude, upper_votes).flatten(1))
    sums = torch.view_as_real(sums).view(count, rows, columns, ORIENTATIONS, 2)
    total, upper = sums.permute(4, 0, 3, 1, 2).contiguous()
    return (total - upper + upper.roll(1, 1)) / (2 * CELL**2)


def mirrored(channels: Tensor) -> Tensor:
    """Return the channels of the left-right mirror image, for ``(n, 10, rows, columns)``."""
    return channels[:, [0, 1, 2, 3, 4, 9, 8, 7, 6, 5]].flip(3)


class ChannelSampler:
    """One image, from which channels are cut at any place, scale and angle.

    Training windows, pyramid levels and the refiner's crops all come from :meth:`cut`, so they
    cannot drift apart. Outside the image, its edge is repeated.
    """

    def __init__(self, image: Tensor) -> None:
        """``image`` is ``(3, height, width)``, BGR from 0 to 255, on any device."""
        self.height, self.width = image.shape[1:]
        self.device = image.device
        with torch.autocast(self.device.type, enabled=False):
            self.octaves = [to_luv(image)]

    def _octave(self, number: int) -> Tensor:
        while len(self.octaves) <= number:
            last = self.octaves[-1]
            if last.shape[1] % 2 or last.shape[2] % 2:
                last = F.pad(last, (0, last.shape[2] % 2, 0, last.shape[1] % 2), "replicate")
            last = last[:, ::2] + last[:, 1::2]
            self.octaves.append((last[..., ::2] + last[..., 1::2]) / 4)
        return self.octaves[number]

    def _sample(
        self, place: list[float], pitch: float, rows: int, columns: int, planes: int, blur: int = 0
    ) -> Tensor:
        """Sample a grid of points ``pitch`` pixels apart, from the octave of nearest pitch."""
        x, y, _, angle = place
        number = max(0, round(math.log2(pitch)) + blur)
        octave = self._octave(number)[None, :planes]
        to_x, to_y = 2 / (octave.shape[3] << number), 2 / (octave.shape[2] << number)
        cos, sin = pitch * math.cos(angle), pitch * math.sin(angle)
        row, column = (
            torch.arange((1 - n) / 2, n / 2, device=self.device) for n in (rows, columns)
        )
        # Points as complex numbers: adding pairs of floats by broadcasting is far slower.
        first_row = column * complex(cos * to_x, sin * to_y) + complex(x * to_x - 1, y * to_y - 1)
        grid = first_row + row[:, None] * complex(-sin * to_x, cos * to_y)
        grid = torch.view_as_real(grid)[None]
        return F.grid_sample(octave, grid, padding_mode="border", align_corners=False)

    def cut(self, places: list[list[float]], rows: int, columns: int, blur: int = 0) -> Tensor:
        """Return standardised channels around each place, ``(places, 10, rows, columns)``.

        A place is its centre's x and y and the side of a cell, all in the image's pixels, and
        a clockwise angle in radians. Gradients are taken ``blur`` octaves coarser than they need.
        """
        if not places:
            return torch.zeros(0, CHANNELS, rows, columns, device=self.device)
        pixels = CELL * (rows + 3), CELL * (columns + 3)  # with a cell around, to normalise by
        light = torch.cat([self._sample(p, p[2] / CELL, *pixels, 1, blur)[0] for p in places])
        colour = torch.cat([self._sample(p, p[2], rows, columns, planes=3) for p in places])
        histograms = gradient_histograms(light)
        around = _smooth(histograms.sum(1, keepdim=True)) + _FAINT_GRADIENT
        histograms = histograms[..., 1:-1, 1:-1] / around
        channels = torch.cat([colour, histograms.sum(1, keepdim=True), histograms], 1)
        mean, deviation = channels.new_tensor([_MEAN, _DEVIATION])[..., None, None]
        return channels.sub_(mean).div_(deviation)
