import os

import pytest
import torch
from torch import nn

from ensemble_plugins.app.engine.runner.networks import create_network
from ensemble_plugins.core.memory_format import channels_last

GRADIENTS = """
import copy
import torch
from ensemble_plugins.core.memory_format import channels_last

torch.manual_seed(0)
for channels in range(1, 18):
    for side in 1, 32:
        layer, images = torch.nn.Conv2d(channels, 4, 1, 2), torch.randn(4, channels, side, side)
        exact = copy.deepcopy(layer).double()
        exact(images.double()).square().mean().backward()
        channels_last(layer)(images.to(memory_format=torch.channels_last)).square().mean().backward()
        torch.testing.assert_close(layer.weight.grad, exact.weight.grad.float())
"""


def test_a_narrow_strided_layer_gets_its_true_gradient_with_avx2(python):
    python("-c", GRADIENTS, env={**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"})


@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "converted"),
    [(4, 1, 2, False), (4, 1, (1, 2), False), (4, 1, 1, True), (4, 3, 2, True), (16, 1, 2, True)],
)
def test_every_other_layer_runs_channels_last(channels, kernel, stride, converted):
    layer = channels_last(nn.Conv2d(channels, 4, kernel, stride))
    maps = layer(torch.randn(2, channels, 8, 8).to(memory_format=torch.channels_last))
    assert maps.is_contiguous(memory_format=torch.channels_last) == converted


def test_a_timm_networks_narrow_shortcut_runs_channels_first():
    network = create_network("resnet18", False, channels=(4, 4, 4, 4))
    maps = torch.randn(2, 4, 8, 8).to(memory_format=torch.channels_last)
    assert network.layer2[0].downsample[0](maps).is_contiguous()
    assert not network.layer2[0].conv1(maps).is_contiguous()
