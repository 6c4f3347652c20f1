import math

import pytest
import torch
import torch.nn.functional as F

from ensemble_plugins.core import objectives
from ensemble_plugins.core.measures import classifier_measures


def test_multiple_choice_trains_only_the_best_member_of_each_sample():
    logits, labels = torch.randn(3, 8, 5), torch.randint(5, (8,))
    losses = torch.stack([F.cross_entropy(member, labels, reduction="none") for member in logits])
    for k, expected in ((1, losses.amin(0).mean()), (3, losses.mean())):
        counts = objectives.best_members(logits, labels, k)
        actual = objectives.member_loss(F.cross_entropy, logits, labels, counts)
        torch.testing.assert_close(actual, expected)


def test_each_bootstrap_sample_holds_63_percent_and_they_are_independent():
    counts = objectives.bootstrap_counts(torch.arange(20_000), 4).double()
    assert (counts > 0).double().mean(1).tolist() == pytest.approx([1 - 1 / math.e] * 4, abs=0.015)
    assert (torch.corrcoef(counts) - torch.eye(4)).abs().max() < 0.03


def test_distillation_equals_torchs_divergence():
    logits, teacher = torch.randn(2, 4, 5), torch.randn(4, 5)
    target = (teacher / 3).softmax(1)
    terms = [F.kl_div((m / 3).log_softmax(1), target, reduction="batchmean") for m in logits]
    torch.testing.assert_close(objectives.distillation_loss(logits, teacher, 3), 9 * sum(terms) / 2)


def test_mean_probability():
    logits = torch.randn(3, 4, 5)
    torch.testing.assert_close(
        objectives.log_mean_probability(logits).exp(), logits.softmax(2).mean(0)
    )


def test_measures_on_a_worked_example():
    members = torch.tensor([[[3.0, 0], [3, 0]], [[3, 0], [0, 1]]])
    measures = classifier_measures(members.mean(0), members, torch.tensor([0, 1]))
    expected = {"accuracy": 0.5, "member_accuracy": 0.75, "oracle_accuracy": 1, "disagreement": 0.5}
    assert {name: measures[name] for name in expected} == expected
    sure, unsure = torch.tensor([3.0, 1.0]).sigmoid().tolist()
    assert measures["calibration_error"] == pytest.approx((1 - sure + unsure) / 2)
