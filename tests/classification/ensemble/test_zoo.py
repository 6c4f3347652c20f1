"""The contract, on the smallest model of a timm family. WHOLE_ZOO=1 takes every family."""

import os

import pytest
import timm
import torch
from timm.models import list_modules

from ensemble_plugins.classification import EnsembleTask, fold, member_outputs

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
# Families that are refused, each with words from the refusal.
REFUSED: dict[str, str] = {}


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


def smallest(family):
    def size(name):
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in timm.create_model(name).parameters())

    return min(timm.list_models(module=family), key=size)


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_the_zoo(name):
    check_contract(name)


@pytest.mark.skipif(not os.environ.get("WHOLE_ZOO"), reason="set WHOLE_ZOO=1; it takes minutes")
def test_every_family(subtests):
    for family in sorted(set(list_modules()) - {"registry"}):
        with subtests.test(family):
            name = smallest(family)
            if family in REFUSED:
                with pytest.raises(ValueError, match=f"{name}.*{REFUSED[family]}"):
                    timm.create_model(f"ensemble_{name}", num_classes=5)
            else:
                check_contract(name)
