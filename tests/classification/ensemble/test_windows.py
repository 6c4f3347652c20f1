import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ensemble_plugins.classification import EnsembleTask, fold, member_outputs, wrap
from ensemble_plugins.classification.ensemble import windows
from ensemble_plugins.core.partition import random_windows

LABELS = torch.arange(6) % 3


@given(st.integers(1, 6), st.integers(1, 6), st.floats(0.01, 0.99))
def test_windows_are_rectangles_of_one_size_in_every_place(rows, columns, side):
    seen = random_windows(1000, rows, columns, side)
    height, width = (max(1, round(side * length)) for length in (rows, columns))
    expected = torch.zeros(rows - height + 1, columns - width + 1, rows, columns, dtype=torch.bool)
    for top in range(rows - height + 1):
        for left in range(columns - width + 1):
            expected[top, left, top : top + height, left : left + width] = True
    assert torch.equal(seen.unique(dim=0), expected.flatten(0, 1).unique(dim=0))


def test_the_loss_and_its_gradient_are_a_loop_over_windows(monkeypatch):
    stock = timm.create_model("cifar_quick", num_classes=3, width=0.25)
    settings = {"members": 2, "diversity": "none", "objective": "mean_logits"}
    model = wrap(copy.deepcopy(stock), window_layer="stages.2", window_weight=0.5, **settings)
    images, seen = torch.randn(6, 3, 32, 32), random_windows(12, 4, 4, 0.5)
    monkeypatch.setattr(windows, "random_windows", lambda *_: seen)

    maps = stock.forward_features(images)
    whole = stock.forward_head(maps)
    first, second = (stock.forward_head(4 * maps * mask[:, None]) for mask in seen.chunk(2))
    teacher = ((first + second).detach() / 6).softmax(1)
    taught = 9 * F.kl_div((whole / 3).log_softmax(1), teacher, reduction="batchmean")
    alone = (F.cross_entropy(first, LABELS) + F.cross_entropy(second, LABELS)) / 2
    expected = F.cross_entropy(whole, LABELS) + 0.5 * (alone + taught)

    result = EnsembleTask(model)(images, LABELS)
    torch.testing.assert_close(result["loss"], expected)
    torch.testing.assert_close(result["output"], whole)
    torch.testing.assert_close(
        torch.autograd.grad(result["loss"], list(model.parameters())),
        torch.autograd.grad(expected, list(stock.parameters())),
    )


@pytest.mark.parametrize(
    ("name", "layer", "settings"),
    [
        ("test_resnet", "layer2", {"supervised_layers": ["layer1", "layer2", "layer3"]}),
        ("test_convnext", "stages.2", {"objective": "distillation", "diversity": "adversarial"}),
        ("swin_tiny_patch4_window7_224", "layers.3", {"members": 2}),  # channels last
    ],
)
def test_a_model_with_windows_trains_and_folds(name, layer, settings):
    model = timm.create_model(f"ensemble_{name}", num_classes=3, window_layer=layer, **settings)
    images = torch.randn(2, *model.pretrained_cfg["input_size"])
    EnsembleTask(model)(images, LABELS[:2])["loss"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    with torch.no_grad():
        assert model(images).shape == fold(model)(images).shape == (2, 3)
        assert torch.equal(fold(model.eval())(images), member_outputs(model, images).logits)


def test_wrapping_leaves_the_seed_alone():
    model = timm.create_model("test_resnet")
    before = torch.get_rng_state()
    wrap(model, window_layer="layer2")
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("test_resnet", {"window_layer": "layer2.0.conv1"}, "layer2.0.conv1.*no connection skips"),
        ("test_vit", {"window_layer": "blocks.1"}, "not a map with rows and columns"),
        ("test_resnet", {"window_layer": "layer9"}, "no layer 'layer9'"),
        ("test_resnet", {"window_layer": "layer2", "window_side": 1}, "below 1, got 1"),
        ("test_resnet", {"window_layer": "layer2", "branch_after": "layer2"}, "drop window_layer"),
    ],
)
def test_windows_that_cannot_be_cut_are_refused_and_the_model_still_works(name, settings, message):
    model = timm.create_model(name, num_classes=3)
    with pytest.raises(ValueError, match=message):
        wrap(model, **settings)
    assert model(torch.randn(2, *model.pretrained_cfg["input_size"])).shape == (2, 3)
