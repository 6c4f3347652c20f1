import copy

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.utils import reparameterize_model

from ensemble_plugins.classification import EnsembleTask, extract_branch, fold, member_outputs, wrap

LABELS = torch.tensor([0, 1, 2, 1])


@pytest.fixture
def images():
    return torch.randn(4, 3, 32, 32)


def stock(name="test_resnet", **kwargs):
    return timm.create_model(name, num_classes=3, **kwargs).eval()


@given(st.lists(st.integers(1, 4), min_size=1, max_size=6), st.sampled_from([0, 0.5]))
def test_wrapping_keeps_the_function_and_the_members_average_to_it(shares, overlap):
    model, images = stock(), torch.randn(2, 3, 32, 32)
    expected = model(images)
    outputs = member_outputs(wrap(model, len(shares), shares=shares, overlap=overlap), images)
    assert torch.equal(model(images), expected)
    torch.testing.assert_close(outputs.members.mean(0), expected)


def test_a_member_is_a_linear_classifier_on_its_own_channels(images):
    model = wrap(stock(), members=4)
    hidden = model.forward_head(model.forward_features(images), pre_logits=True)
    parts = zip(hidden.chunk(4, 1), model.fc.weight.chunk(4, 1), strict=True)
    expected = torch.stack([4 * x @ w.T + model.fc.bias for x, w in parts])
    torch.testing.assert_close(member_outputs(model, images).members, expected)


def test_a_folded_model_is_a_stock_copy_that_forgets_our_keywords(images):
    model = stock("ensemble_test_resnet", members=3, diversity="adversarial")
    folded = fold(model)
    assert repr(folded) == repr(stock())
    assert not any(
        module._forward_hooks or module._forward_pre_hooks for module in folded.modules()
    )
    assert folded.pretrained_cfg["architecture"] == "test_resnet"
    assert "members" not in getattr(folded, "_model_args", {})
    assert torch.equal(folded(images), member_outputs(model, images).logits)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": "mean_probabilities"}, "averages probabilities.*independent"),
        ({"branch_after": "layer2"}, "does not fold.*extract_branch"),
    ],
)
def test_what_cannot_fold_is_refused_with_the_way_out(settings, message):
    with pytest.raises(ValueError, match=message):
        fold(wrap(stock(), **settings))


def test_the_split_survives_copying_and_a_new_classifier(images):
    model = copy.deepcopy(wrap(stock(), 4))
    model.reset_classifier(7)
    outputs = member_outputs(model, images)
    assert outputs.members.shape == (4, 4, 7)
    assert outputs.members.std(0).min() > 0


@pytest.mark.parametrize("name", ["repvit_m0_9", "levit_128s"])
def test_the_split_survives_reparameterising(name):
    model, images = wrap(stock(name)), torch.randn(1, 3, 224, 224)
    outputs = member_outputs(reparameterize_model(model), images)
    torch.testing.assert_close(outputs.members.mean(0), model(images), atol=1e-4, rtol=0)
    assert outputs.members.std(0).min() > 0


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("test_resnet", "input"),
        ("test_resnet", "layer2"),
        ("test_convnext", "stages.1"),
        ("test_efficientnet", "blocks.2"),
        ("test_vit", "blocks.3"),
    ],
)
def test_each_branch_of_a_treenet_is_a_stock_model(name, layer):
    model, images = stock(name), torch.randn(4, 3, 160, 160)
    single = sum(parameter.numel() for parameter in model.parameters())
    wrap(model, 3, branch_after=layer, branch_init="random").train()
    total = sum(parameter.numel() for parameter in model.parameters())
    assert total == 3 * single if layer == "input" else single < total < 3 * single
    EnsembleTask(model)(images, LABELS)["loss"].backward()
    assert [name for name, p in model.named_parameters() if p.grad is None] == []

    members, plain = member_outputs(model.eval(), images).members, stock(name)
    torch.testing.assert_close(model(images), members.mean(0))
    assert not torch.allclose(members[0], members[1])
    for index, expected in enumerate(members):
        plain.load_state_dict(extract_branch(model, index).state_dict())
        torch.testing.assert_close(plain(images), expected)


class Scaled(torch.nn.Module):
    """Its weight feeds a layer, and also a connection past that layer."""

    def __init__(self):
        super().__init__()
        self.scale, self.act = torch.nn.Parameter(torch.ones(1, 1)), torch.nn.Tanh()

    def forward(self, x):
        return self.act(x * self.scale) + x * self.scale


def test_a_branch_that_would_differ_alone_is_refused():
    model = stock("cifar_quick", width=0.25)
    model.stages.append(Scaled())
    wrap(model, 2, branch_after="stages.3.act")
    model.ensemble.branches[0].stages[3].scale.data += 1
    with pytest.raises(ValueError, match=r"branch 1 is no network of its own.*whole block"):
        extract_branch(model, 1)


def test_a_distilled_treenet_folds_to_its_first_branch(images):
    model = wrap(stock(), branch_after="layer3", objective="distillation").eval()
    assert torch.equal(fold(model)(images), member_outputs(model, images).members[0])


def test_only_members_that_differ_carry_mutual_information(images):
    same, other = (
        member_outputs(wrap(stock(), branch_after="layer1", branch_init=how), images)
        for how in ("copy", "random")
    )
    expected = torch.distributions.Categorical(logits=same.logits).entropy()
    torch.testing.assert_close(same.entropy, expected)
    assert same.mutual_information.max() < 1e-6 < other.mutual_information.min()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"members": 0}, "members must be"),
        ({"members": 65}, "from 1 to 64"),
        ({"diversity": "dropout"}, "unknown diversity 'dropout'"),
        ({"diversity_wieght": 1}, "unknown option 'diversity_wieght'"),
        ({"diversity_layers": ["layer9"]}, "no layer 'layer9': try layer"),
        ({"shares": [1, 2]}, "shares must hold 4"),
    ],
)
def test_bad_settings_are_explained_and_leave_the_model_alone(settings, message):
    model = stock()
    with pytest.raises((TypeError, ValueError), match=message):
        wrap(model, **settings)
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("name", "place", "shared", "copied"),
    [
        ("test_resnet", "early", "layer1.", "layer2."),
        ("test_vit", "early", "blocks.1.", "blocks.2."),
        ("test_resnet", "late", "layer3.", "layer4."),
        ("test_vit", "late", "blocks.3.", "blocks.4."),
        ("test_convnext", "late", "stages.2.", "stages.3."),
    ],
)
def test_a_branch_needs_no_layers_name(name, place, shared, copied):
    tree = wrap(timm.create_model(name, num_classes=3), members=2, branch_after=place)
    own = "\n".join(tree.ensemble.branches[0].state_dict())
    assert shared not in own
    assert copied in own
