"""The optimiser of the default detector."""

import copy

import pytest
import torch
from timm.optim import Muon
from torch import nn

from ensemble_plugins.detection import ConvMuon


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 16, 1)]
    return nn.Sequential(*layers, nn.Conv2d(16, 16, 3, groups=16), nn.GroupNorm(2, 16))


def run(model, optimizer, steps):
    for step in steps:
        draws = torch.Generator().manual_seed(step)
        for each in model.parameters():
            each.grad = torch.empty_like(each).copy_(torch.randn(each.shape, generator=draws))
        optimizer.step()


@pytest.mark.parametrize("has_bfloat16", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_matrices_move_as_under_timms_muon_and_the_rest_as_under_adamw(
    monkeypatch, has_bfloat16, layout
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    start, ours, theirs, adam = network(), network().to(memory_format=layout), network(), network()
    settings = {"lr": 0.1, "weight_decay": 0.5}
    run(ours, ConvMuon(ours.parameters(), **settings), range(3))
    run(
        theirs,
        Muon(theirs.parameters(), nesterov=True, ns_coefficients="original", **settings),
        range(3),
    )
    run(adam, torch.optim.AdamW(adam.parameters(), betas=(0.9, 0.95), **settings), range(3))
    for name, weight in ours.named_parameters():
        expected = theirs if name in ("1.weight", "2.weight", "3.weight") else adam
        moved = (expected.get_parameter(name) - start.get_parameter(name)).norm()
        assert (weight - expected.get_parameter(name)).norm() < 0.05 * moved


def test_a_stored_state_goes_on_as_if_nothing_had_stopped():
    whole, parted = network(), network()
    run(whole, ConvMuon(whole.parameters()), range(4))
    first, second = ConvMuon(parted.parameters()), ConvMuon(parted.parameters())
    run(parted, first, range(2))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    run(parted, second, range(2, 4))
    torch.testing.assert_close(parted.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_layer_with_no_gradient_or_one_of_zero_stays():
    model = network()
    model[1].weight.grad = torch.zeros_like(model[1].weight)
    ConvMuon(model.parameters(), weight_decay=0).step()
    torch.testing.assert_close(model.state_dict(), network().state_dict())
