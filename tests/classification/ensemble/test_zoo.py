"""The contract of ``wrap``, on the smallest model of a timm family. WHOLE_ZOO=1 takes them all."""

import copy

import pytest
import timm
import torch
from torch import nn
from torchvision import models

from ensemble_plugins.classification import EnsembleTask, extract_branch, fold, member_outputs, wrap
from tests.timm_families import FAMILIES, smallest

SAMPLE = [
    "resnet10t",
    "convnext_atto",
    "tinynet_e",
    "mobilenetv3_small_050",  # the classifier is wider than the features
    "regnetx_002",
    "vit_tiny_patch16_224",
    "deit_tiny_distilled_patch16_224",  # two classifiers
    "swin_tiny_patch4_window7_224",
    "eva02_tiny_patch14_224",
    "dla46_c",  # a convolution classifies
    "repvit_m0_9",  # a composite classifies
]


def check_contract(name):
    model = timm.create_model(f"ensemble_{name}", num_classes=5).train()
    images = torch.randn(2, *model.pretrained_cfg["input_size"])
    loss = EnsembleTask(model)(images, torch.tensor([0, 3]))["loss"]
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
    torch.optim.SGD(model.parameters(), lr=0.01).step()

    stock = timm.create_model(name, num_classes=5).eval()
    stock.load_state_dict(fold(model).state_dict(), strict=True)
    with torch.no_grad():
        members = member_outputs(model.eval(), images[:1]).members
        torch.testing.assert_close(stock(images[:1]), members.mean(0), atol=1e-4, rtol=1e-4)
    assert members.std(0).max() > 0


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_the_zoo(name):
    check_contract(name)


@pytest.mark.skipif(not FAMILIES, reason="set WHOLE_ZOO=1; it takes minutes")
@pytest.mark.parametrize("family", FAMILIES or [None])
def test_every_family(family):
    check_contract(smallest(family))


def perceptron(*after):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(3 * 32 * 32, 12), nn.ReLU(), nn.Linear(12, 5), *after
    )


OTHERS = {
    "shufflenet": lambda: models.shufflenet_v2_x0_5(num_classes=5),
    "mobilenet": lambda: models.mobilenet_v2(num_classes=5, width_mult=0.1),  # a nested classifier
    "vit": lambda: models.VisionTransformer(32, 16, 1, 2, 16, 16, num_classes=5),
    "sequential": perceptron,
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_model_that_ends_in_a_linear_layer_trains_and_folds(name):
    model, images = OTHERS[name]().eval(), torch.randn(4, 3, 32, 32)
    last = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    nn.init.normal_(last.weight)
    stock, hidden = copy.deepcopy(model), []
    last.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0]))
    wrap(model, 2, diversity="adversarial")
    outputs, half = member_outputs(model, images), last.in_features // 2
    torch.testing.assert_close(outputs.logits, stock(images))
    first = 2 * hidden[0][:, :half] @ last.weight[:, :half].T + last.bias
    torch.testing.assert_close(outputs.members[0], first, atol=1e-4, rtol=1e-4)

    EnsembleTask(model.train())(images, torch.arange(4))["loss"].backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    folded = fold(model).eval()
    assert repr(folded) == repr(stock)
    stock.load_state_dict(folded.state_dict())
    torch.testing.assert_close(stock(images), model.eval()(images))


def test_a_sequential_branches_once_it_states_its_input():
    model, images = perceptron(), torch.randn(4, 3, 32, 32)
    with pytest.raises(ValueError, match=r"Sequential fails.*input_size"):
        wrap(model, 2, branch_after="2")
    model.pretrained_cfg = {"input_size": (3, 32, 32)}
    members = member_outputs(wrap(model, 2, branch_after="2"), images).members
    torch.testing.assert_close(extract_branch(model, 1)(images), members[1])
    assert not torch.allclose(*members)


@pytest.mark.parametrize("after", [nn.Softmax(1), nn.BatchNorm1d(5)])
def test_a_model_that_does_not_end_in_its_linear_layer_is_refused(after):
    with pytest.raises(ValueError, match=r"Sequential .* nn.Linear"):
        member_outputs(wrap(perceptron(after)), torch.randn(4, 3, 32, 32))


def test_wrapping_leaves_no_cached_weights_behind():
    narrow = {"embed_dim": (16, 16, 24), "depth": (1, 1, 1), "num_classes": 5}
    stock, model = (timm.create_model("levit_128s", **narrow).eval() for _ in range(2))
    wrap(model, diversity_layers="stages.1")
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.3)
    model.load_state_dict(stock.state_dict(), strict=False)
    images = torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        torch.testing.assert_close(model(images), stock(images), atol=0, rtol=0)
