from pathlib import Path

import pytest
import torch
from torch import nn

from ensemble_plugins.io.formats import network_prefix, weights_of
from ensemble_plugins.io.weight_names import below
from ensemble_plugins.io.weights import read_weights


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


LAYOUTS = {
    "plain": lambda net: net.state_dict(),
    "compiled in DDP": lambda net: net.state_dict(prefix="module._orig_mod."),
    "DDP, compiled": lambda net: {"model": net.state_dict(prefix="_orig_mod.module."), "epoch": 3},
    "Lightning": lambda net: {
        "state_dict": net.state_dict(prefix="model._orig_mod.") | {"loss.weight": torch.ones(3)},
        "hyper_parameters": {"data": Path("photos")},
    },
    "beside a teacher": lambda net: {"teacher": network().state_dict(), "net": net.state_dict()},
    "averaged": lambda net: network().state_dict(prefix="net.") | net.state_dict(prefix="ema.net."),
    "twice": lambda net: net.state_dict(prefix="a.") | net.state_dict(prefix="b."),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_network_is_found_in_each_layout(layout, tmp_path):
    torch.save(LAYOUTS[layout](net := network()), tmp_path / "weights.pth")
    weights = weights_of(read_weights(tmp_path / "weights.pth"))
    found = below(weights, network_prefix(weights, net.state_dict()))
    torch.testing.assert_close(found, dict(net.state_dict()))


def test_two_different_networks_are_refused():
    weights = network().state_dict(prefix="a.") | network().state_dict(prefix="b.")
    with pytest.raises(ValueError, match=r"under 'a\.' and 'b\.'"):
        network_prefix(weights, network().state_dict())
