"""Storing a network's kernels channels last, in which convolutions run fastest."""

from itertools import chain

import torch
from torch import Tensor, nn

from ensemble_plugins.core.cpu_convolutions import speed_up

# On a CPU, a strided 1 x 1 convolution with fewer input channels than a vector register holds
# overruns a buffer when it computes its kernel's gradient channels last (oneDNN issue 6035).
_WIDEST_REGISTER = 16


def _overruns(layer: nn.Conv2d) -> bool:
    narrow = layer.in_channels // layer.groups < _WIDEST_REGISTER
    return narrow and layer.kernel_size == (1, 1) and max(layer.stride) > 1


def _channels_first(layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (inputs[0].to(memory_format=torch.contiguous_format), *inputs[1:])


def channels_last(network: nn.Module) -> nn.Module:
    """Convert ``network`` in place, but for the layers that cannot train in that layout."""
    for tensor in chain(network.parameters(), network.buffers()):
        if tensor.ndim == 4:  # `network.to` would fail on the five axes of a 3-D kernel
            tensor.data = tensor.data.to(memory_format=torch.channels_last)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            speed_up(layer)
        if isinstance(layer, nn.Conv2d) and _overruns(layer):
            layer.to(memory_format=torch.contiguous_format)
            layer.register_forward_pre_hook(_channels_first)
    return network
