"""The network that turns a window's rough box into a close box or ellipse."""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from ensemble_plugins.core.checks import check_choice, check_count, check_counts
from ensemble_plugins.detection.acf import shapes
from ensemble_plugins.detection.acf.channels import CHANNELS, FACE, WINDOW, ChannelSampler

CROP = 2 * WINDOW
"""The side of a crop in cells: a window, one octave finer."""
_RASTER = 40
_STEP = 0.2  # an output of 1 moves a face by this share of its half-height


def _raster(faces: Tensor, shape: str) -> Tensor:
    """Draw faces, given in the units of a crop, with edges soft enough to have a gradient."""
    steps = torch.linspace(-1.6, 1.6, _RASTER, device=faces.device)
    centre_x, centre_y, half_width, half_height, roll = faces.T[..., None, None]
    x, y = steps - centre_x, steps[:, None] - centre_y
    across = (x * roll.cos() + y * roll.sin()) / half_width
    along = (y * roll.cos() - x * roll.sin()) / half_height
    if shape == "box":
        return torch.sigmoid(30 * (1 - torch.maximum(across.abs(), along.abs())))
    return torch.sigmoid(15 * (1 - across.square() - along.square()))


def raster_iou(first: Tensor, second: Tensor, shape: str) -> Tensor:
    """Return the differentiable IoU of pairs of faces, each ``(n, 5)`` in the units of a crop."""
    one, other = _raster(first, shape), _raster(second, shape)
    both, apart = (one + other).sum((1, 2)), (one - other).abs().sum((1, 2))
    return (both - apart) / (both + apart)


@MODELS.register_module(force=True)  # an export's copy may have come first
class FaceRefiner(nn.Module):
    """Regresses a face from the crop around a detection.

    A crop's units have their origin at its centre, and the rough face's half-height as 1.

    Args:
        shape: ``"ellipse"`` or ``"box"``.
        loss: ``"iou"`` or ``"squared"``.
        widths: the channels of the three convolutions.
        hidden: the width of the linear layer.
        dropout: on that layer.
    """

    def __init__(
        self,
        shape: str = "ellipse",
        loss: str = "iou",
        widths: Sequence[int] = (16, 32, 32),
        hidden: int = 2048,
        dropout: float = 0.5,
    ) -> None:
        super().__init__()
        check_choice("refiner shape", shape, ("ellipse", "box"))
        check_choice("refiner loss", loss, ("iou", "squared"))
        check_count("hidden", hidden)
        if len(check_counts("widths", widths)) != 3:
            raise ValueError(f"the refiner's widths must name three layers, got {widths!r}")
        self.shape, self.kind = shape, loss
        layers: list[nn.Module] = []
        for before, after in zip((CHANNELS, *widths), widths, strict=False):
            pool = nn.MaxPool2d(3, 2, ceil_mode=True)
            layers += [nn.Conv2d(before, after, 5, padding=1), pool, nn.ReLU()]
        self.convs = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.hidden = nn.Sequential(
            nn.Linear(9 * widths[-1], hidden), nn.ReLU(), nn.Dropout(dropout)
        )
        self.out = nn.Linear(hidden, 5 if shape == "ellipse" else 4)
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def forward(self, crops: Tensor) -> Tensor:
        """Return the ``(n, 5)`` faces in ``(n, 10, 40, 40)`` crops, in the crops' units."""
        features = self.convs(crops.contiguous(memory_format=torch.channels_last))
        with torch.autocast(crops.device.type, enabled=False):  # casting would cost more
            change = _STEP * self.out(self.hidden(features.flatten(1).float()))
        width, height = change[:, 2:3].exp(), change[:, 3:4].exp()
        roll = change[:, 4:] if self.shape == "ellipse" else torch.zeros_like(width)
        return torch.cat([change[:, :2], shapes.ASPECT * width, height, roll], 1)

    def loss(self, crops: Tensor, faces: Tensor) -> Tensor:
        if self.shape == "box":
            faces = shapes.from_boxes(shapes.to_boxes(faces))
        found = self(crops)
        if self.kind == "squared":
            return (found - faces).square().sum(1).mean()
        return 1 - raster_iou(found, faces, self.shape).mean()

    def refine(self, image: ChannelSampler, faces: Tensor) -> Tensor:
        """Return closer ``(n, 5)`` faces for rough ones, both in the image's pixels."""
        places = [[x, y, half / FACE, 0] for x, y, _, half, _ in faces.tolist()]
        crops = image.cut(places, CROP, CROP)
        found = self(crops)
        found[:, :4] *= faces[:, 3:4]
        found[:, :2] += faces[:, :2]
        return found
