"""Each loss on tensors that have a CUDA device and no values, which needs no GPU.

They raise where devices are mixed, and wherever a real GPU would have to be waited for.
"""

import pytest
import timm
import torch
from torch._subclasses import FakeTensorMode

from ensemble_plugins.classification import EnsembleTask, member_outputs
from ensemble_plugins.classification.ensemble.settings import DEFAULT_DIVERSITY_WEIGHTS, OBJECTIVES
from ensemble_plugins.core.objectives import bootstrap_counts


def on_fake_gpu(model):
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, value in tensors.items():
                if value is not None:
                    tensors[name] = torch.empty(value.shape, dtype=value.dtype, device="cuda")
    return model


def batch():
    return torch.randn(4, 3, 32, 32, device="cuda"), torch.arange(4, device="cuda")


@pytest.mark.parametrize(
    "settings",
    [{"diversity": name, "diversity_layers": "stages.2"} for name in DEFAULT_DIVERSITY_WEIGHTS]
    + [{"objective": name} for name in OBJECTIVES]
    + [{"objective": name, "branch_after": "stages.1"} for name in OBJECTIVES]
    + [{"window_layer": "stages.2"}, {"supervised_layers": "stages.1", "overlap": 0.5}]
    + [{}, {"members": 3, "redraw": True, "diversity": "activation"}],
    ids=str,
)
def test_the_loss_stays_on_the_device_and_never_reads_a_value(settings):
    model = timm.create_model("ensemble_cifar_quick", width=0.25, **settings)
    with FakeTensorMode():
        images, labels = batch()
        result = EnsembleTask(on_fake_gpu(model))(images, labels)
        result["information"] = member_outputs(model.eval(), images).mutual_information
    assert {value.device.type for value in result.values()} == {"cuda"}
    assert (result["loss"].shape, result["output"].shape) == ((), (4, 10))


def test_bagging_draws_on_the_device():
    """Its loss does wait, for the number of images drawn."""
    with FakeTensorMode():
        assert bootstrap_counts(torch.arange(4, device="cuda"), members=3).is_cuda


def test_a_weight_left_on_the_host_is_noticed():
    model = timm.create_model("ensemble_cifar_quick", width=0.25, objective="distillation")
    with FakeTensorMode():
        on_fake_gpu(model).ensemble.gate._parameters["weight"] = torch.empty(4, 128)
        with pytest.raises(RuntimeError, match=r"cpu.*cuda|cuda.*cpu"):
            EnsembleTask(model)(*batch())
