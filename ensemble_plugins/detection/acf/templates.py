"""One linear template for each pose."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from ensemble_plugins.core.checks import check_count


@MODELS.register_module(force=True)  # an export's copy may have come first
class PoseTemplates(nn.Module):
    """A template for each pair of a roll and a yaw group. The best one scores a window.

    Args:
        in_channels: the network's last width, which the detector fills in.
        side: that of the network's last features, which the detector fills in too.
        yaws: how many equal groups divide the yaws from -100 to 100 degrees.
        rolls: in degrees, clockwise.
    """

    rolls: Tensor

    def __init__(
        self, in_channels: int, side: int, yaws: int = 1, rolls: Sequence[float] = (0,)
    ) -> None:
        super().__init__()
        check_count("yaws", yaws, 16)
        check_count("the number of rolls", len(rolls), 16)
        self.side, self.yaws = side, yaws
        angles = torch.tensor(rolls, dtype=torch.float32).deg2rad().repeat_interleave(yaws)
        self.register_buffer("rolls", angles, persistent=False)
        self.weight = nn.Parameter(0.01 * torch.randn(len(angles), in_channels, side, side))
        self.bias = nn.Parameter(torch.zeros(len(angles)))

    def forward(self, features: Tensor) -> Tensor:
        """Score every window of a feature map, giving ``(n, poses, rows, columns)``."""
        # A convolution with so few outputs leaves most of a vector unit idle, so each row of
        # each template is an output of its own, and the rows are added afterwards.
        kernels = self.weight.permute(2, 0, 1, 3).flatten(0, 1)[:, :, None]
        by_row = F.conv2d(features, kernels).unflatten(1, (self.side, -1))
        rows = features.shape[2] - self.side + 1
        scores = self.bias[:, None, None]
        for row in range(self.side):
            scores = scores + by_row[:, row, :, row : row + rows]
        return scores

    def assign(self, scores: Tensor, poses: Tensor) -> Tensor:
        """Return the template that each window trains: the best of those that fit its pose.

        ``scores`` is ``(windows, templates)``. ``poses`` is ``(windows, 2)``, the yaw and the
        roll in radians, or NaN where one is unknown, as both are for background.
        """
        yaw, roll = poses[:, :1], poses[:, 1:]
        group = ((yaw / math.radians(200) + 0.5) * self.yaws).floor().clamp(0, self.yaws - 1)
        groups = torch.arange(len(self.rolls), device=scores.device) % self.yaws
        distance = (roll - self.rolls).abs()
        fits = (yaw.isnan() | (group == groups)) & ~(distance > distance.amin(1, keepdim=True))
        return scores.masked_fill(~fits, -math.inf).argmax(1)
