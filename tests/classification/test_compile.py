import copy

import pytest
import timm
import torch
from torch._subclasses import FakeTensorMode

from ensemble_plugins.classification import EnsembleTask
from ensemble_plugins.classification.settings import DEFAULT_DIVERSITY_WEIGHTS, OBJECTIVES


@pytest.mark.parametrize("diversity", DEFAULT_DIVERSITY_WEIGHTS)
def test_the_head_and_its_losses_compile_to_one_graph_with_the_same_gradients(diversity):
    torch.compiler.reset()
    eager = EnsembleTask(timm.create_model("ensemble_cifar_quick", width=0.25, diversity=diversity))
    compiled = torch.compile(copy.deepcopy(eager), fullgraph=True, backend="aot_eager")
    for _ in range(2):  # the second step must not read what the first recorded
        images, labels = torch.randn(4, 3, 32, 32), torch.arange(4)
        for task in (eager, compiled):
            task(images, labels)["loss"].backward()
    torch.testing.assert_close(*([p.grad for p in task.parameters()] for task in (eager, compiled)))


@pytest.mark.parametrize(
    "settings",
    [{"diversity": name} for name in DEFAULT_DIVERSITY_WEIGHTS]
    + [{"objective": name, "branch_after": "stages.1"} for name in OBJECTIVES],
    ids=str,
)
def test_the_loss_never_reads_a_value_on_the_host(settings):
    """A fake tensor has no values, so whatever would wait for a GPU raises here."""
    model = timm.create_model("ensemble_cifar_quick", width=0.25, **settings)
    task = EnsembleTask(model)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert task(torch.randn(4, 3, 32, 32), torch.arange(4))["loss"].requires_grad
