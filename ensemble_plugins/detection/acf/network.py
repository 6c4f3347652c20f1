"""The convolutional network between the channels and the templates."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from ensemble_plugins.core.checks import check_counts
from ensemble_plugins.detection.acf.channels import CHANNELS, WINDOW

TEMPLATE = 12
"""The side of the last feature map of a window."""


def normalise_contrast(features: Tensor) -> Tensor:
    """Give the channels at each position zero mean and unit variance.

    With no neighbours involved, a window scores the same alone as inside an image.
    """
    by_position = features.permute(0, 2, 3, 1)
    return F.layer_norm(by_position, by_position.shape[3:], eps=1e-2).permute(0, 3, 1, 2)


def _dropout(features: Tensor, rate: float) -> Tensor:
    """Drop out from 16 random bits a value. torch's own takes a fifth of a step on a CPU."""
    by_position = features.permute(0, 2, 3, 1)
    bits = features.new_empty(features.numel() // 4, dtype=torch.int64).random_(-(2**63), None)
    kept = bits.view(torch.int16).view(by_position.shape) >= round((rate - 0.5) * 65535)
    return (by_position * kept.to(features.dtype).div_(1 - rate)).permute(0, 3, 1, 2)


@MODELS.register_module()
class ACFNet(nn.Module):
    """Unpadded convolutions that take a window of 20 x 20 cells to 12 x 12.

    Args:
        widths: each layer's channels. Two layers have 5 x 5 kernels, and four have 3 x 3. The
            published Big network is ``(64, 256, 512, 512)``.
        dropout: on the last layer.
    """

    def __init__(self, widths: Sequence[int] = (64, 128), dropout: float = 0.1) -> None:
        super().__init__()
        self.widths = check_counts("widths", widths)
        if len(widths) not in (2, 4):
            raise ValueError(f"widths must name two layers or four, got {widths!r}")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, got {dropout!r}")
        shrink = (WINDOW - TEMPLATE) // len(widths)
        self.sides = [WINDOW - shrink * (layer + 1) for layer in range(len(widths))]
        pairs = zip((CHANNELS, *widths), widths, strict=False)
        convs = [nn.Conv2d(before, after, shrink + 1) for before, after in pairs]
        for conv in convs:
            nn.init.normal_(conv.weight, std=0.01)
            nn.init.zeros_(conv.get_parameter("bias"))
        self.convs = nn.ModuleList(convs).to(memory_format=torch.channels_last)
        self.dropout = dropout

    def forward(self, channels: Tensor) -> list[Tensor]:
        """Return every layer's features, for channels of shape ``(n, 10, rows, columns)``."""
        layers = [normalise_contrast(self.convs[0](channels).relu_())]
        for conv in self.convs[1:]:
            layers.append(conv(layers[-1]).relu_())
        if self.training and self.dropout:
            layers[-1] = _dropout(layers[-1], self.dropout)
        return layers
