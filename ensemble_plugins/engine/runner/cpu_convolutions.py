"""Faster training on a CPU, for two kinds of convolution on which torch takes most of a step.

A 3 x 3 convolution on a map of 4 x 4 or less runs as a matrix product. A depthwise one runs in
float32 under bfloat16, where its gradient has a fast kernel only at 3 x 3 with a stride of 1.
"""

from functools import partial
from typing import Any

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


def _on_small_maps(layer: nn.Conv2d, maps: Tensor, weight: Tensor, bias: None) -> Tensor:
    side = max(maps.shape[2:]) // layer.stride[0]
    if not (
        _trains_on_cpu(maps) and (side <= _LARGEST_SIDE or len(maps) * side**2 <= _FEWEST_PLACES)
    ):
        return nn.Conv2d._conv_forward(layer, maps, weight, bias)
    if torch.is_autocast_enabled("cpu"):
        maps = maps.to(torch.get_autocast_dtype("cpu"))
    return _Product.apply(maps, weight, layer.stride[0])


def _in_float32(layer: nn.Conv2d, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (_trains_on_cpu(maps) and torch.is_autocast_enabled("cpu")):
        return nn.Conv2d._conv_forward(layer, maps, weight, bias)
    with torch.autocast("cpu", enabled=False):
        result = nn.Conv2d._conv_forward(layer, maps.float(), weight, bias)
    return result.to(torch.get_autocast_dtype("cpu"))


def _trains_on_cpu(maps: Tensor) -> bool:
    return maps.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling()


def speed_up(layer: nn.Conv2d) -> None:
    """Give this one layer the faster form, if it has one. Inference is not affected."""
    form = layer.kernel_size, layer.padding, layer.dilation, layer.padding_mode
    is_plain = form == ((3, 3), (1, 1), (1, 1), "zeros") and len(set(layer.stride)) == 1
    if is_plain and layer.groups == 1 and layer.bias is None:
        vars(layer)["_conv_forward"] = partial(_on_small_maps, layer)
    elif 1 < layer.groups == layer.in_channels and not (is_plain and layer.stride[0] == 1):
        vars(layer)["_conv_forward"] = partial(_in_float32, layer)
