import copy

import pytest
import torch
from torch import nn

from ensemble_plugins.engine.runner.memory_format import channels_last


def results(layer, maps):
    output = layer(maps)
    return output, torch.autograd.grad(output.float().square().sum(), [maps, layer.weight])


@pytest.mark.parametrize(("side", "stride"), [(2, 1), (4, 1), (4, 2), (7, 2)])
def test_a_convolution_as_a_product_is_torchs(side, stride):
    layer = nn.Conv2d(3, 5, 3, stride, 1, bias=False)
    maps = torch.randn(2, 3, side, side, requires_grad=True)
    ours = results(copy.deepcopy(channels_last(copy.deepcopy(layer))), maps)
    assert "Product" in ours[0].grad_fn.name()
    torch.testing.assert_close(ours, results(layer, maps))


def test_a_depthwise_convolution_computes_in_float32_under_bfloat16():
    layer = channels_last(nn.Conv2d(4, 4, 5, 2, 2, groups=4))
    maps = torch.randn(2, 4, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        ours = layer(maps)
    assert ours.equal(layer(maps).bfloat16())
