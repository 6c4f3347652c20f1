"""Layers that are converted, frozen or replicated after the model became an ensemble."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest
import timm
import torch
from timm.layers import convert_sync_batchnorm
from timm.utils import freeze
from torch import nn
from torch.nn.parallel._functions import Gather

from ensemble_plugins.classification import EnsembleTask, extract_branch, fold, member_outputs, wrap

LABELS = torch.arange(5) % 3
CONVERSIONS = [convert_sync_batchnorm, nn.SyncBatchNorm.convert_sync_batchnorm]


@pytest.fixture
def images():
    return torch.randn(5, 3, 32, 32)


def create(name="test_resnet", **settings):
    return timm.create_model(f"ensemble_{name}", num_classes=3, members=3, **settings)


def step(model, images):
    torch.manual_seed(1)
    result = EnsembleTask(model)(images, LABELS, torch.arange(5))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return result, torch.autograd.grad(result["loss"], trained)


def check_branches(model, images):
    members = member_outputs(model.eval(), images).members
    for index, expected in enumerate(members):
        torch.testing.assert_close(extract_branch(model, index)(images), expected)


@pytest.mark.parametrize("convert", CONVERSIONS, ids=["timm", "torch"])
@pytest.mark.parametrize(
    "settings",
    [
        {"branch_after": "layer2", "diversity_layers": "layer3.0.bn1"},
        {"branch_after": "bn1"},
        {"supervised_layers": "bn1"},
        {"window_layer": "bn1"},
    ],
    ids=str,
)
def test_converting_to_sync_batch_norm_changes_no_gradient(images, convert, settings):
    model = create(**settings)
    converted = convert(copy.deepcopy(model))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in converted.modules())
    torch.testing.assert_close(step(converted, images), step(model, images))


def test_a_branch_is_extracted_with_the_layers_that_the_model_has_now(images):
    model = convert_sync_batchnorm(create(branch_after="layer2"))
    assert isinstance(extract_branch(model, 1).bn1, nn.SyncBatchNorm)
    step(model, images)
    check_branches(model, images)


def test_a_trunk_that_timm_froze_stays_fixed_under_its_branches(images):
    model = create(branch_after="layer2")
    freeze(model, ["conv1", "bn1", "layer1", "layer2"])  # replaces their batch norms
    trunk = copy.deepcopy(model.bn1.state_dict())
    step(model, images)
    torch.testing.assert_close(model.bn1.state_dict(), trunk)
    check_branches(model, images)


def frozen_vit():
    model = timm.create_model("test_vit", num_classes=3).requires_grad_(False)
    model.blocks[4:].requires_grad_()
    return wrap(model, 3, branch_after="blocks.3", branch_init="random")


def test_a_frozen_position_embedding_is_shared_and_not_drawn_again(images):
    model = frozen_vit()
    step(model, images)
    check_branches(model, images)
    assert not any(branch.head.weight.requires_grad for branch in model.ensemble.branches)


def test_a_stale_copy_of_a_shared_parameter_never_replaces_the_models(images):
    saved, model = frozen_vit().eval(), frozen_vit().eval()
    weights = saved.state_dict()
    weights["ensemble.branches.1.pos_embed"] = torch.randn_like(saved.pos_embed)
    model.load_state_dict(weights)
    assert torch.equal(model(images), saved(images))


def test_a_treenet_is_pickled_and_a_branch_alone_says_what_to_use(images):
    model = create(branch_after="layer2").eval()
    assert torch.equal(model(images), pickle.loads(pickle.dumps(model))(images))
    with pytest.raises(ValueError, match="extract_branch"):
        model.ensemble.branches[0](images)


def test_a_hook_of_the_users_still_sees_the_logits(images):
    model, seen = create(branch_after="layer2"), []
    model.register_forward_hook(lambda module, args, output: seen.append(output))
    assert torch.equal(step(model, images)[0]["output"], *seen)


class TwoReplicas(nn.DataParallel):
    """torch's replication and gathering, with two threads on the CPU in place of two GPUs."""

    def __init__(self, module):
        nn.Module.__init__(self)  # its own would move the model to a GPU, if there is one
        self.module, self.dim = module, 0

    def forward(self, images):
        replicas, together = self.replicate(self.module, [0, 1]), threading.Barrier(2, timeout=60)

        def wait(module, args):  # so that both passes are under way at once
            together.wait()

        with self.module.fc.register_forward_pre_hook(wait), ThreadPoolExecutor(2) as pool:
            outputs = list(pool.map(nn.Module.__call__, replicas, images.chunk(2)))
        return self.gather(outputs, "cpu")


@pytest.fixture
def parallel(monkeypatch):
    def broadcast(tensors, devices, detach):
        return [[tensor.clone() for tensor in tensors] for _ in devices]

    replication = import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(replication, "_broadcast_coalesced_reshape", broadcast)
    monkeypatch.setattr(Gather, "apply", lambda device, dim, *parts: torch.cat(parts, dim))
    return TwoReplicas


@pytest.mark.parametrize(
    "settings",
    [
        {"diversity_layers": "layer3", "bagging": True},
        {"diversity": "disagreement", "supervised_layers": "layer2"},
        {"branch_after": "layer2", "objective": "distillation", "diversity": "adversarial"},
        {"branch_after": "bn1", "objective": "mean_probabilities"},
    ],
    ids=str,
)
def test_data_parallel_gives_the_results_of_one_device(parallel, images, settings):
    model = create(**settings).eval()  # batch norm would be each replica's own
    split = parallel(convert_sync_batchnorm(copy.deepcopy(model)))
    for _ in range(2):
        torch.testing.assert_close(split(images), model(images))
        torch.testing.assert_close(step(split, images), step(model, images))
    outputs = (vars(member_outputs(each, images)) for each in (split, model))
    torch.testing.assert_close(*outputs)


def test_data_parallel_cuts_windows_in_each_replica(parallel, images):
    # A window this wide is the whole map, so the replicas' random draws do not matter.
    model = create(window_layer="layer2", window_side=0.99)
    for module in model.children():
        module.eval()
    torch.testing.assert_close(step(parallel(model), images), step(model, images))


def test_a_wrapper_that_skips_the_models_hooks_is_named(images):
    class Direct(TwoReplicas):
        def forward(self, images):
            return self.module.forward(images)

    with pytest.raises(ValueError, match="Direct bypassed the ensemble's hooks"):
        member_outputs(Direct(create()), images)


class ModulesToSave(nn.Module):
    """As PEFT's wrapper, which runs a copy of the layer for the active adapter."""

    def __init__(self, layer):
        super().__init__()
        self.modules_to_save = nn.ModuleDict({name: copy.deepcopy(layer) for name in "ab"})
        self.original_module = layer.requires_grad_(False)
        self.active_adapters, self.disable_adapters = ["a"], False

    def forward(self, hidden):
        layer = self.original_module if self.disable_adapters else self.modules_to_save["a"]
        return layer(hidden)


@pytest.mark.parametrize("is_timm", [True, False])
def test_the_members_split_the_copy_of_the_classifier_that_peft_runs(images, is_timm):
    model, name = timm.create_model("test_resnet", num_classes=3), "fc"
    if not is_timm:
        model, name = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 3)), "1"
    stock = wrap(copy.deepcopy(model), 3)
    model.set_submodule(name, saved := ModulesToSave(model.get_submodule(name)))
    saved.original_module.weight.data *= 2
    wrap(model, 3)
    expected = member_outputs(stock.eval(), images).members
    torch.testing.assert_close(member_outputs(model.eval(), images).members, expected)
    saved.disable_adapters = True
    torch.testing.assert_close(member_outputs(model, images).members.mean(0), model(images))
    saved.lora_A = nn.ModuleDict()
    with pytest.raises(ValueError, match="to its modules_to_save"):
        member_outputs(model, images)


class PeftModel(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.base_model = model

    def __getattr__(self, name):
        inner = super().__getattr__("base_model")
        return inner if name == "base_model" else getattr(inner, name)

    def forward(self, images):
        return self.base_model(images)


def test_an_ensemble_inside_pefts_model_folds(images):
    stock = fold(model := PeftModel(create()).eval())
    assert not hasattr(stock, "ensemble")
    torch.testing.assert_close(stock(images), model(images))
