import copy

import pytest
import torch
from mmengine import Config
from torch import nn

from ensemble_plugins.app.engine.runner.precision import sound_convolutions
from ensemble_plugins.core.memory_format import channels_last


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


@pytest.mark.parametrize(
    ("kernel", "side", "stride", "padding"),
    [(5, 2, 1, 2), (5, 8, 2, 2), (5, 9, 2, 0), (3, 7, 2, 1), (7, 6, 1, 3)],
)
def test_a_depthwise_convolution_in_bfloat16_is_torchs(kernel, side, stride, padding):
    layer = nn.Conv2d(4, 4, kernel, stride, padding, groups=4)
    maps = torch.randn(3, 4, side, side + 1, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        output, gradients = results(channels_last(copy.deepcopy(layer)), maps)
    assert "Depthwise" in output.grad_fn.next_functions[0][0].name()
    wanted, wanted_gradients = results(layer, maps)
    for ours, theirs in zip((output, *gradients), (wanted, *wanted_gradients), strict=True):
        assert (ours - theirs).abs().max() < 0.03 * theirs.abs().max()


def test_bfloat16_gradients_hold_at_stride_2_on_a_map_one_wide(monkeypatch):
    monkeypatch.setattr("mmengine.device.utils.DEVICE", "cpu")
    conv, maps = torch.nn.Conv2d(64, 256, 3, 2, 1), torch.randn(2, 64, 8, 1)
    expected = torch.autograd.grad(conv(maps).sum(), conv.weight)
    config = Config({"optim_wrapper": {"type": "BFloat16OptimWrapper"}})
    with sound_convolutions(conv, config), torch.autocast("cpu", torch.bfloat16):
        total = conv(maps).sum()
    torch.testing.assert_close(torch.autograd.grad(total, conv.weight), expected, atol=0.1, rtol=0)
