"""Gradient checkpointing must change no gradient."""

import copy

import pytest
import timm
import torch
from torch import nn

from ensemble_plugins.classification import EnsembleTask, extract_branch, member_outputs, wrap

LABELS = torch.arange(4) % 3
CASES = [
    # ResNets and EfficientNets run their blocks without calling the stages.
    ("test_resnet", {"branch_after": "layer2", "diversity_layers": ["layer1", "layer3"]}),
    ("test_resnet", {"branch_after": "layer3.0.bn2", "objective": "distillation"}),
    ("test_resnet", {"diversity_layers": "layer3", "supervised_layers": "layer2.0.conv1"}),
    ("test_resnet", {"window_layer": "layer2", "diversity_layers": ["layer2", "layer3"]}),
    ("test_efficientnet", {"branch_after": "blocks", "diversity": "adversarial"}),
    ("test_efficientnet", {"window_layer": "blocks.2"}),
    ("test_convnext", {"branch_after": "stages.1.blocks.0.norm"}),
    ("test_convnext", {"window_layer": "stages.1.blocks"}),
    ("test_vit", {"branch_after": "blocks.3.attn", "diversity_layers": "blocks.4"}),
    ("test_vit", {"branch_after": "blocks"}),
    # A whole stage is one segment, so these cut one in the middle.
    ("cifar_resnet32", {"branch_after": "stages.2.1"}),
    ("cifar_resnet32", {"window_layer": "stages.2.1"}),
]


def stock(name):
    options = {"width": 0.25} if name.startswith("cifar") else {"drop_path_rate": 0.2}
    model = timm.create_model(name, num_classes=3, **options).double()
    for parameter in model.parameters():  # some start at zero, which would silence their block
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


@pytest.fixture
def images():
    return torch.randn(4, 3, 32, 32, dtype=torch.double)


def gradients(model, images):
    """Return the gradients of two steps that share one backward pass."""
    torch.manual_seed(1)
    task = EnsembleTask(model)
    (task(images, LABELS)["loss"] + task(-images, LABELS)["loss"]).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def checkpointed(model):
    model = copy.deepcopy(model)
    model.set_grad_checkpointing()
    return model


@pytest.mark.parametrize(("name", "settings"), CASES, ids=str)
def test_the_gradients_are_those_without_checkpointing(images, name, settings):
    def ensemble(model):
        torch.manual_seed(0)
        return wrap(model, 3, **settings)

    plain = stock(name)
    before = ensemble(checkpointed(plain))
    after = checkpointed(ensemble(plain))
    expected = gradients(plain, images)
    for model in (before, after):
        torch.testing.assert_close(gradients(model, images), expected)
        # Nothing of the step is left in the model.
        assert len(copy.deepcopy(model).forward_features(images)) == len(images)


@torch.no_grad()
def test_a_checkpointed_treenet_predicts_and_gives_up_its_branches(images):
    model = wrap(stock("test_resnet"), 2, branch_after="layer2").eval()
    expected, model = member_outputs(model, images).members, checkpointed(model)
    torch.testing.assert_close(model(images), expected.mean(0))
    torch.testing.assert_close(extract_branch(model, 1)(images), expected[1])


def test_the_branches_follow_the_models_switch(images):
    model, runs = wrap(stock("test_resnet"), 2, branch_after="layer2"), []
    model.ensemble.branches[0].layer4[0].register_forward_pre_hook(lambda *_: runs.append(1))
    counts = []
    for enable in (True, False):
        model.set_grad_checkpointing(enable)
        runs.clear()
        EnsembleTask(model)(images, LABELS)["loss"].backward()
        counts.append(len(runs))
    assert counts == [2, 1]


@pytest.mark.filterwarnings("ignore:This ensemble is being trained")
def test_passes_with_and_without_windows_share_a_backward_pass(images):
    def mixed(model):
        torch.manual_seed(1)
        loss = model(images).sum() + EnsembleTask(model)(images, LABELS)["loss"]
        return torch.autograd.grad(loss + model(-images).sum(), list(model.parameters()))

    model = wrap(stock("cifar_resnet32"), 2, window_layer="stages.2.1")
    torch.testing.assert_close(mixed(checkpointed(model)), mixed(model))


@pytest.fixture
def reentrant():
    timm.layers.set_reentrant_ckpt(True)
    yield
    timm.layers.set_reentrant_ckpt(False)


@pytest.mark.parametrize("settings", [{"diversity_layers": "layer3"}, {"branch_after": "layer2"}])
def test_reentrant_checkpointing_is_refused_where_it_hides_a_layer(reentrant, images, settings):
    model = checkpointed(wrap(stock("test_resnet"), **settings))
    with pytest.raises(ValueError, match=r"reentrant.*'layer\d'.*TIMM_REENTRANT_CKPT"):
        gradients(model, images)
    model.set_grad_checkpointing(False)
    assert all(gradient is not None for gradient in gradients(model, images).values())


@pytest.mark.parametrize(
    ("name", "settings"),
    [("test_resnet", {"window_layer": "layer2"}), ("test_convnext", {"branch_after": "stages.1"})],
)
def test_reentrant_checkpointing_works_elsewhere(reentrant, images, name, settings):
    model = wrap(stock(name), **settings)
    torch.testing.assert_close(gradients(checkpointed(model), images), gradients(model, images))


def test_a_shared_layer_that_runs_twice_in_a_recomputed_segment_is_refused(images):
    model = stock("cifar_quick")
    act, convs = nn.Tanh(), [nn.Conv2d(8, 8, 1).double() for _ in range(3)]
    model.stages[1].extend([act, convs[0], act, convs[1], convs[2]])
    wrap(model, 2, branch_after="stages.1.6")
    with pytest.raises(ValueError, match=r"'stages\.1\.3' runs several times.*whole block"):
        gradients(checkpointed(model), images)


class Stage(nn.Sequential):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("keyword", ["branch_after", "window_layer", "diversity_layers"])
def test_a_layer_that_checkpointing_bypasses_is_named(images, keyword):
    model = stock("test_resnet")
    model.layer2 = Stage(*model.layer2)
    with pytest.raises(ValueError, match=r"'layer2'.*was not run.*gradient checkpointing"):
        gradients(checkpointed(wrap(model, **{keyword: "layer2"})), images)
