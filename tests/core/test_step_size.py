import pytest
import torch
from torch import nn

from ensemble_plugins.core.step_size import for_weights_of, tolerated_step


def test_the_step_follows_the_scale_of_the_weights_which_are_put_back():
    layer, images, steps = nn.Linear(16, 8, bias=False), torch.randn(20, 16), []
    for factor in (1, 0.1):
        before = layer.weight.data.mul_(factor).clone()
        loss = layer(images[:10]).square().sum()
        (gradient,) = torch.autograd.grad(loss, layer.weight)
        steps.append(tolerated_step({layer.weight: gradient}, lambda: layer(images[10:])))
        assert layer.weight.equal(before)
    assert steps[0] == pytest.approx(10 * steps[1], rel=1e-3)


@pytest.mark.parametrize(
    ("size", "norm", "step", "expected"),
    [
        (0.03, True, 1e-3, 1e-3),
        (0.25, True, 1e-3, 2.5e-3),
        (0.04, True, 1e-5, 1.4e-4),
        (0.04, False, 1e-5, 1e-5),
    ],
)
def test_a_step_is_raised_for_large_matrices_and_under_batch_norm(size, norm, step, expected):
    network = torch.nn.Sequential(torch.nn.Linear(4, 4), *[torch.nn.BatchNorm1d(4)] * norm)
    torch.nn.init.constant_(network[0].weight, -size)
    assert for_weights_of(network, network.parameters(), step) == pytest.approx(expected)
