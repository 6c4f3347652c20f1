"""GeM pooling with learnt powers, as a user's own embedder may have it."""

from typing import Any

import torch
from timm.layers import SelectAdaptivePool2d
from torch import Tensor, nn


class GeM(nn.Module):
    """The generalised mean of each channel. ``powers`` is 1, or the number of channels."""

    def __init__(self, powers: int) -> None:
        super().__init__()
        self.p = nn.Parameter(torch.ones(powers, 1, 1))

    def forward(self, maps: Tensor) -> Tensor:
        return maps.clamp(min=1e-6).pow(self.p).mean((2, 3), keepdim=True).pow(1 / self.p)


def average_pooling(backbone: nn.Module) -> str | None:
    """Return the name of the layer that averages a timm network's last map, if it has one."""
    names = [
        f"{name}.pool"
        for name, layer in backbone.named_modules()
        if isinstance(layer, SelectAdaptivePool2d) and isinstance(layer.pool, nn.AdaptiveAvgPool2d)
    ]
    return names[-1] if names else None


def only_averages(backbone: Any, images: Tensor) -> bool:
    """Whether a timm network's output is the mean of its last map, with no layer after that."""
    maps = backbone.forward_features(images)
    maps = torch.randn_like(maps)  # an untrained network's own may be all but zero
    pooled, mean = backbone.forward_head(maps), maps.flatten(2).mean(2)
    return pooled.shape == mean.shape and torch.allclose(pooled, mean, atol=1e-5)
