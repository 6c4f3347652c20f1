"""3x3 convolutions on very small maps, as matrix products.

At 64 pixels a ResNet's last maps are 2x2 and 4x4, where torch's CPU kernel takes most of a
step. This computes the same, so that the suite fits on two cores. Every arm gets it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LARGEST_SIDE = 4
_FEWEST_PLACES = 256  # of a whole batch: a detector's maps are larger, but few


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, stride: int) -> Tensor:
        padded = F.pad(maps.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).contiguous()
        shape = len(maps), *((side - 1) // stride + 1 for side in maps.shape[2:])
        image, row, column, _ = padded.stride()
        steps = image, row * stride, column * stride, row, 1
        patches = padded.as_strided((*shape, 3, 3 * column), steps).reshape(-1, 9 * column)
        matrix = weight.permute(0, 2, 3, 1).flatten(1).to(maps.dtype)
        ctx.save_for_backward(patches, matrix)
        ctx.padded, ctx.stride = padded.shape, stride
        return (patches @ matrix.T).view(*shape, -1).permute(0, 3, 1, 2).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        (patches, matrix), stride, (gradient,) = ctx.saved_tensors, ctx.stride, gradients
        batch, channels, height, width = gradient.shape
        rows = gradient.permute(0, 2, 3, 1).reshape(-1, channels)
        of_weight = (rows.T.contiguous() @ patches).float().view(channels, 3, 3, -1)
        of_patches = (rows @ matrix).view(batch, height, width, 3, 3, -1)
        padded = rows.new_zeros(ctx.padded)
        for i in range(3):
            for j in range(3):
                padded[:, i::stride, j::stride][:, :height, :width] += of_patches[:, :, :, i, j]
        return padded[:, 1:-1, 1:-1].permute(0, 3, 1, 2), of_weight.permute(0, 3, 1, 2), None


@contextmanager
def as_products() -> Iterator[None]:
    stock = nn.Conv2d.forward

    def forward(layer: nn.Conv2d, maps: Tensor) -> Tensor:
        form = layer.kernel_size, layer.padding, layer.dilation, layer.groups, layer.bias is None
        side = max(maps.shape[2:]) // layer.stride[0]
        small = maps.is_cpu and (side <= _LARGEST_SIDE or len(maps) * side**2 <= _FEWEST_PLACES)
        if small and form == ((3, 3), (1, 1), (1, 1), 1, True) and len(set(layer.stride)) == 1:
            if torch.is_autocast_enabled("cpu"):
                maps = maps.to(torch.get_autocast_dtype("cpu"))
            return _Product.apply(maps, layer.weight, layer.stride[0])
        return stock(layer, maps)

    with mock.patch.object(nn.Conv2d, "forward", forward):
        yield
