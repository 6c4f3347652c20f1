"""Members whose channels are drawn anew at each step, which is the default."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ensemble_plugins.classification import EnsembleTask, member_outputs, wrap
from ensemble_plugins.core import objectives
from ensemble_plugins.core.partition import member_slices
from ensemble_plugins.core.split_head import draw_order, member_products


def layer(width, classes, **settings):
    return wrap(nn.Sequential(nn.Linear(width, classes)), **settings)


@given(st.integers(6, 40), st.integers(1, 6), st.sampled_from([0, 0.5]))
def test_the_products_are_those_of_a_naive_loop(width, members, overlap):
    features, weight, order = torch.randn(3, width), torch.randn(5, width), torch.randperm(width)
    slices = member_slices(width, [1] * members, overlap)
    groups = [order[part] for part in slices]
    shared = weight / torch.cat(groups).bincount()
    expected = torch.stack([members * features[:, own] @ shared[:, own].T for own in groups])
    products = member_products(features, weight, slices, order)
    torch.testing.assert_close(products, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(products.mean(0), features @ weight.T, atol=1e-4, rtol=1e-4)


def test_each_step_has_other_members_and_the_model_stays_stock():
    model, features, labels = layer(200, 5), torch.randn(4, 200), torch.arange(4)
    assert model.state_dict().keys() == {"0.weight", "0.bias"}
    task, (weight, bias) = EnsembleTask(model), model.parameters()
    torch.manual_seed(1)
    first, second = task(features, labels), task(features, labels)
    torch.manual_seed(1)
    groups = draw_order(200, features.device).split([67, 66, 67])
    losses = [
        F.cross_entropy(F.linear(3 * features[:, g], weight[:, g], bias), labels) for g in groups
    ]
    torch.testing.assert_close(first["loss"], sum(losses) / 3)
    assert first["loss"] != second["loss"]
    assert first["output"].equal(model[0](features))
    assert member_outputs(model.eval(), features).members.equal(
        member_outputs(model, features).members
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (16, True, "none")),
        ({"diversity": "none"}, (16, True, "none")),
        ({"redraw": False}, (16, False, "none")),
        ({"members": 8, "redraw": True}, (8, True, "none")),
        ({"redraw": True, "diversity": "activation"}, (16, True, "activation")),
        ({"members": 4}, (4, False, "activation")),
        ({"diversity": "adversarial"}, (4, False, "adversarial")),
        ({"diversity_weight": 0.3}, (4, False, "activation")),
        ({"shares": [1, 2, 3, 4]}, (4, False, "activation")),
        ({"objective": "distillation"}, (4, False, "activation")),
    ],
    ids=str,
)
def test_what_auto_means(settings, expected):
    found = layer(1024, 10, **settings).ensemble.settings
    assert (found.members, found.redraw, found.diversity) == expected


@pytest.mark.parametrize("setting", [{"bagging": True}, {"diversity": "adversarial"}], ids=str)
def test_what_needs_fixed_members_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=f"{min(setting)}.* needs members that stay the same"):
        layer(128, 3, redraw=True, **setting)


def test_many_classes_cost_one_more_layer_and_keep_only_their_logits(monkeypatch):
    model, features = layer(1024, 10_000), torch.randn(32, 1024, requires_grad=True)
    targets, kept = torch.randn(32, 10_000).softmax(1), {}
    logits = 4 * model.ensemble.settings.members * targets.numel()

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def step(model):
        torch.manual_seed(0)
        return EnsembleTask(model)(features, targets)["loss"]

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with hooks, FlopCounterMode(display=False) as counter:
        loss = step(model)
    assert counter.get_total_flops() <= 2 * (2 * 32 * 1024 * 10_000)
    assert sum(kept.values()) < 2 * model[0].weight.nbytes + 1.25 * logits
    monkeypatch.setattr(objectives, "_MOST_AT_ONCE", 2**40)
    gradients = [torch.autograd.grad(each, features) for each in (loss, step(copy.deepcopy(model)))]
    torch.testing.assert_close(*gradients)


def test_a_distilled_models_two_classifiers_share_the_draw():
    model = timm.create_model("ensemble_deit_tiny_distilled_patch16_224", img_size=32, depth=1)
    outputs = member_outputs(model, torch.randn(2, 3, 32, 32))
    torch.testing.assert_close(outputs.members.mean(0), outputs.logits)
    assert outputs.members.std(0).min() > 0
