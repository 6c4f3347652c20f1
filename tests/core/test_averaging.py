import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar
from torch import nn

from ensemble_plugins import average
from ensemble_plugins.core.averaging import greedy_choice
from ensemble_plugins.core.calibration import fit_temperature


def network(classes=3):
    layers = nn.Linear(32, 32), nn.Dropout(), nn.BatchNorm1d(32), nn.Linear(32, 32)
    return nn.Sequential(*layers, nn.Linear(32, classes))


def relatives(count):
    start = network()
    models = [copy.deepcopy(start) for _ in range(count)]
    for parameter in (p for model in models for p in model.parameters()):
        parameter.data += 0.02 * torch.randn_like(parameter)
    return models


def test_the_average_is_the_mean_and_leaves_its_inputs_alone():
    models = relatives(3)
    before = copy.deepcopy([model.state_dict() for model in models])
    mean = average(models, loader=[torch.randn(8, 32)])
    for name, value in mean.named_parameters():
        torch.testing.assert_close(value, torch.stack([s[name] for s in before]).mean(0))
    torch.testing.assert_close([model.state_dict() for model in models], before, atol=0, rtol=0)


def test_statistics_are_measured_again_without_dropout():
    batches = [(torch.randn(16, 32) + 3, None) for _ in range(4)]
    mean = average(relatives(2), loader=batches)
    hidden = torch.stack([mean[0](images) for images, _ in batches])
    torch.testing.assert_close(mean[2].running_mean, hidden.mean((0, 1)))
    torch.testing.assert_close(mean[2].running_var, hidden.var(1).mean(0))
    assert mean[2].momentum == 0.1
    with pytest.raises(ValueError, match="no batch"):
        average(relatives(2), loader=[])


def test_frozen_statistics_stay():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            return super().train(False)

    models = [Frozen(*model) for model in relatives(2)]
    assert not average(models, loader=[torch.randn(8, 32) + 3])[2].running_mean.any()


def test_a_member_that_lowers_the_score_is_left_out():
    models = relatives(3)
    for model, bias in zip(models, (9.0, 1.0, -2.0), strict=True):
        model[4].bias.data.fill_(bias)
    once = iter([torch.randn(8, 32)])
    mean = average(models, loader=once, score=lambda model: -model[4].bias[0].abs().item())
    assert mean[4].bias[0].item() == -0.5


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=6))
def test_a_greedy_choice_is_never_below_the_best_member(values):
    def score(kept):
        return -abs(sum(values[member] for member in kept) / len(kept))

    alone = [score([member]) for member in range(len(values))]
    kept, value = greedy_choice(alone, score)
    assert value == score(kept) >= max(alone)


def test_models_that_cannot_be_averaged_are_refused_with_the_cause():
    with pytest.raises(ValueError, match="unrelated starts"):
        average([network(), network()])
    with pytest.raises(ValueError, match=r"4\.weight has the shapes \(3, 32\) and \(4, 32\)"):
        average([network(), network(4)])
    first, second = relatives(2)
    first.pretrained_cfg, second.pretrained_cfg = ({"label_names": n} for n in ("abc", "acb"))
    with pytest.raises(ValueError, match="another order"):
        average([first, second])
    first[0].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="diverged"):
        average([first, first])


def test_a_new_last_layer_is_no_unrelated_start():
    first, second = relatives(2)
    first[4], second[4] = nn.Linear(32, 10), nn.Linear(32, 10)
    assert average([first, second])[4].out_features == 10


def test_the_temperature_is_the_one_that_scipy_finds():
    logits = 2 * torch.randn(5000, 5)
    labels = torch.distributions.Categorical(logits=logits / 0.6).sample()
    best = minimize_scalar(lambda t: F.cross_entropy(logits / t, labels).item(), bounds=(0.1, 5))
    assert fit_temperature(logits, labels) == pytest.approx(best.x, rel=0.01)


def test_a_few_images_without_a_mistake_do_not_make_a_model_certain():
    labels = torch.arange(10) % 2
    logits = F.one_hot(labels).float()
    confidence = (logits / fit_temperature(logits, labels)).softmax(1).max().item()
    assert confidence == pytest.approx(1 - 0.5 / 12)


@pytest.mark.parametrize(
    "other", [{"mean": (0, 0, 0)}, {"input_size": (3, 64, 64)}, {"crop_pct": 0.9}]
)
def test_models_that_prepare_their_images_differently_are_refused(other):
    models, usual = relatives(2), {"mean": [0.5] * 3, "input_size": [3, 32, 32], "crop_pct": 1.0}
    models[0].pretrained_cfg, models[1].pretrained_cfg = usual, usual | {"mean": (0.5,) * 3}
    average(models)
    models[1].pretrained_cfg |= other
    with pytest.raises(ValueError, match=f"differently \\({next(iter(other))} is"):
        average(models)
