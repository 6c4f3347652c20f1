import copy

import pytest
import timm
import torch

from ensemble_plugins.classification import EnsembleTask
from ensemble_plugins.classification.ensemble.settings import DEFAULT_DIVERSITY_WEIGHTS


def assert_same_gradients(*tasks):
    for step in range(2):  # the second step must not read what the first recorded
        images, labels = torch.randn(4, 3, 32, 32), torch.arange(4)
        for task in tasks:
            torch.manual_seed(step)  # the same draw of members
            task(images, labels)["loss"].backward()
    torch.testing.assert_close(*([p.grad for p in task.parameters()] for task in tasks))


@pytest.mark.parametrize("diversity", DEFAULT_DIVERSITY_WEIGHTS)
def test_the_head_and_its_losses_compile_to_one_graph_with_the_same_gradients(diversity):
    torch.compiler.reset()
    eager = EnsembleTask(timm.create_model("ensemble_cifar_quick", width=0.25, diversity=diversity))
    compiled = torch.compile(copy.deepcopy(eager), fullgraph=True, backend="aot_eager")
    assert_same_gradients(eager, compiled)


@pytest.mark.parametrize(
    ("settings", "checkpointed"),
    [
        ({"branch_after": "stages.1", "diversity_layers": "stages.2"}, False),
        ({"window_layer": "stages.1", "window_side": 0.99, "diversity_layers": "stages.1"}, True),
    ],
    ids=["treenet", "windows"],
)
def test_the_compiled_model_of_timms_task_has_the_same_gradients(settings, checkpointed):
    torch.compiler.reset()
    model = timm.create_model("ensemble_cifar_quick", width=0.25, members=2, **settings)
    eager, compiled = EnsembleTask(copy.deepcopy(model)), EnsembleTask(model)
    model.set_grad_checkpointing(checkpointed)
    compiled.compile(backend="aot_eager")
    assert_same_gradients(eager, compiled)
