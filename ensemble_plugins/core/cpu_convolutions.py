"""Faster training on a CPU, for two kinds of convolution on which torch takes most of a step.

A 3 x 3 convolution on a map of 4 x 4 or less runs as a matrix product. A depthwise one gets
its gradients by other routes under bfloat16, which has fast kernels only for 3 x 3 at stride 1.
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


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        ctx.save_for_backward(maps, weight)
        ctx.stride, ctx.padding = stride, padding
        return F.conv2d(maps, weight.to(maps.dtype), None, stride, padding, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (maps, weight), stride, padding = ctx.saved_tensors, ctx.stride, ctx.padding
        (batch, channels, *size), side = maps.shape, weight.shape[-1]
        gradient = gradients[0].contiguous(memory_format=torch.channels_last)
        tensors = [
            t.to(maps.dtype if stride == 1 else torch.float32) for t in (gradient, maps, weight)
        ]
        form = None, [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], channels
        of_maps, of_weight, _ = torch.ops.aten.convolution_backward(
            *tensors, *form, [True, side <= 3, False]
        )
        if side > 3:  # each map, convolved with its own gradient
            planes = maps.permute(2, 3, 0, 1).reshape(1, *size, -1).permute(0, 3, 1, 2)
            kernels = gradient.reshape(-1, 1, *gradient.shape[2:])
            each = F.conv2d(planes, kernels, None, 1, padding, stride, batch * channels)
            of_weight = each[0, :, :side, :side].float().reshape(batch, *weight.shape).sum(0)
        return of_maps.to(maps.dtype), of_weight, None, None


def _depthwise(layer: nn.Conv2d, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (_trains_on_cpu(maps) and torch.is_autocast_enabled("cpu")):
        return nn.Conv2d._conv_forward(layer, maps, weight, bias)
    maps = maps.to(torch.get_autocast_dtype("cpu"))
    result = _Depthwise.apply(maps, weight, layer.stride[0], layer.padding[0])
    return result if bias is None else result + bias.to(result.dtype)[:, None, None]


def _trains_on_cpu(maps: Tensor) -> bool:
    return maps.is_cpu and torch.is_grad_enabled() and not torch.compiler.is_compiling()


def speed_up(layer: nn.Conv2d) -> None:
    """Give this one layer the faster form, if it has one. Inference is not affected."""
    sides = layer.kernel_size, layer.stride, layer.padding
    if any(len(set(pair)) > 1 for pair in sides) or layer.dilation != (1, 1):
        return
    if layer.padding_mode != "zeros":
        return
    side, stride, padding = (pair[0] for pair in sides)
    if (side, padding, layer.groups) == (3, 1, 1) and layer.bias is None:
        vars(layer)["_conv_forward"] = partial(_on_small_maps, layer)
    elif 1 < layer.groups == layer.in_channels == layer.out_channels and (side, stride) != (3, 1):
        vars(layer)["_conv_forward"] = partial(_depthwise, layer)
