"""The classifier's start in closed form."""

import copy
import math

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from ensemble_plugins.classification import EnsembleTask, linear_probe, member_outputs, wrap
from ensemble_plugins.core.ridge import fit_ridge


def changed_by_probe(model, batches):
    before = copy.deepcopy(model.state_dict())
    linear_probe(model, batches)
    return {key for key, value in model.state_dict().items() if not value.equal(before[key])}


@pytest.mark.parametrize("members", [4, "auto"])
def test_it_fits_every_member_and_changes_no_other_weight(members):
    model = timm.create_model("ensemble_test_resnet", num_classes=4, members=members)
    images, labels = 3 * torch.randn(8, 3, 32, 32) + 1, torch.arange(8) % 4
    changed = changed_by_probe(model, [(images, labels), (images, torch.full((8,), -1))])
    assert model.training
    assert changed & dict(model.named_parameters()).keys() == {"fc.weight", "fc.bias"}
    for mode in (False, True):  # it holds under the stored statistics, and under the batch's
        assert (member_outputs(model.train(mode), images).logits.argmax(1) == labels).all()


def test_frozen_batch_norm_keeps_its_statistics():
    model = timm.create_model("ensemble_test_resnet", num_classes=4)
    model.bn1.eval()
    changed = changed_by_probe(model, [(torch.randn(8, 3, 32, 32), torch.arange(8) % 4)])
    assert "layer1.0.bn1.running_mean" in changed
    assert "bn1.running_mean" not in changed


@pytest.mark.parametrize(("width", "classes"), [(192, 2), (2048, 2), (192, 2000), (1024, 100)])
def test_redrawn_members_start_better_than_chance_on_new_images(width, classes):
    centres, labels = torch.randn(classes, width), torch.arange(max(200, 3 * classes)) % classes
    seen, new = ((centres[labels] + torch.randn(len(labels), width)).relu() for _ in range(2))
    model = wrap(nn.Sequential(nn.Linear(width, classes)))
    linear_probe(model, [(seen, labels)])
    assert EnsembleTask(model)(new[:200], labels[:200])["loss"] < 0.7 * math.log(classes)


def test_the_fit_for_random_channels_is_that_on_many_draws():
    features, targets = torch.rand(40, 6), torch.randn(40, 2)
    drawn = torch.cat([F.dropout(features, 0.75) for _ in range(4000)])
    direct = torch.linalg.lstsq(drawn, (targets - targets.mean(0)).repeat(4000, 1)).solution
    fitted = fit_ridge(features, targets, centre=False, kept=0.25).weight
    assert F.cosine_similarity(fitted.flatten(), direct.T.flatten(), dim=0) > 0.995


@pytest.mark.parametrize("members", [4, "auto"])
def test_several_labels_an_image_start_at_their_own_rates(members):
    rates = torch.tensor([0.03, 0.09, 0.4, 0.0])
    features, targets = torch.rand(1000, 128), (torch.rand(1000, 4) < rates).float()
    model = wrap(nn.Sequential(nn.Linear(128, 4)), members)
    linear_probe(model, [(features, targets), (features, -torch.ones(1000, 4))])
    started = model.eval()(features).sigmoid().mean(0)
    torch.testing.assert_close(started, targets.mean(0), atol=0.01, rtol=0)
