"""The convolutional network between the channels and the templates."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn

from ensemble_plugins.core.checks import check_counts
from ensemble_plugins.detection.acf.channels import CHANNELS, WINDOW

_EPSILON, _NARROW = 1e-2, 64


def normalise_contrast(features: Tensor) -> Tensor:
    """Give the channels at each position zero mean and unit variance.

    With no neighbours involved, a window scores the same alone as inside an image.
    """
    by_position, width = features.permute(0, 2, 3, 1), features.shape[1]
    if features.requires_grad or width > _NARROW:
        return F.layer_norm(by_position, (width,), eps=_EPSILON).permute(0, 3, 1, 2)
    # On rows this short, layer_norm spends most of its time starting each one.
    centred = by_position @ (torch.eye(width, device=features.device) - 1 / width).to(features)
    length = torch.linalg.vector_norm(centred, dim=3, keepdim=True).float()
    scale = (length * length / width + _EPSILON).rsqrt().to(centred.dtype)
    return centred.mul_(scale).permute(0, 3, 1, 2)


def _dropout(features: Tensor, rate: float) -> Tensor:
    """Drop out from 16 random bits a value. torch's own takes a fifth of a step on a CPU."""
    by_position = features.permute(0, 2, 3, 1)
    bits = features.new_empty(-(-features.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    bits = bits.view(torch.int16)[: features.numel()]
    kept = bits.view(by_position.shape) >= round((rate - 0.5) * 65535)
    return (by_position * kept.to(features.dtype).div_(1 - rate)).permute(0, 3, 1, 2)


@MODELS.register_module(force=True)  # an export's copy may have come first
class ACFNet(nn.Module):
    """Unpadded convolutions that take a window of 20 x 20 cells to its template's features.

    Args:
        widths: each layer's channels. The published Big network is ``(64, 256, 512, 512)``.
        kernels: each layer's side. The published ones, ``(5, 5)`` and Big's ``(3, 3, 3, 3)``,
            leave 12 x 12 features. Smaller ones let each block see less of the face.
        dropout: on the last layer.
    """

    def __init__(
        self,
        widths: Sequence[int] = (64, 128),
        kernels: Sequence[int] = (5, 5),
        dropout: float = 0.1,
    ) -> None:
        super().__init__()
        self.widths = check_counts("widths", widths)
        if len(check_counts("kernels", kernels)) != len(widths):
            raise ValueError(f"give one kernel for each of the widths {widths!r}, got {kernels!r}")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, got {dropout!r}")
        self.sides = [WINDOW - lost for lost in accumulate(side - 1 for side in kernels)]
        if self.sides[-1] < 1:
            raise ValueError(f"the kernels {kernels!r} outgrow a window of {WINDOW}: shrink them")
        convs = list(map(nn.Conv2d, (CHANNELS, *widths), widths, kernels))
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
