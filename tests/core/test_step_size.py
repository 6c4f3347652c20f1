import pytest
import torch
from torch import nn

from ensemble_plugins.core.step_size import tolerated_step


def test_the_step_follows_the_scale_of_the_weights_which_are_put_back():
    layer, images, steps = nn.Linear(16, 8, bias=False), torch.randn(20, 16), []
    for factor in (1, 0.1):
        before = layer.weight.data.mul_(factor).clone()
        loss = layer(images[:10]).square().sum()
        steps.append(tolerated_step([layer.weight], loss, lambda: layer(images[10:])))
        assert layer.weight.equal(before)
    assert steps[0] == pytest.approx(10 * steps[1], rel=1e-3)
