import pytest
import torch
import torch.nn.functional as F

from ensemble_plugins.core.ridge import fit_ridge
from ensemble_plugins.teachers.committee import WIDTH, Examples, fit_committee


def test_left_out_scores_are_those_of_a_fit_without_the_sample():
    features, targets = F.normalize(torch.randn(12, 5)), F.one_hot(torch.arange(12) % 3).float()
    centred, ridge = targets - targets.mean(0), fit_ridge(features, targets, centre=False)
    scale = (
        ridge.weight.T
        / torch.linalg.solve(features.T @ features + 0.5 * torch.eye(5), features.T @ centred)
    ).mean()
    for row in range(12):
        x, y = (torch.cat([each[:row], each[row + 1 :]]) for each in (features, centred))
        weight = torch.linalg.solve(x.T @ x + 0.5 * torch.eye(5), x.T @ y)
        torch.testing.assert_close(
            ridge.left_out[row], scale * features[row] @ weight, atol=1e-3, rtol=1e-3
        )


def examples(noises, count=300):
    labels = torch.arange(count) % 5
    return Examples(
        [F.one_hot(labels, 8) + noise * torch.randn(count, 8) for noise in noises], labels
    )


@pytest.mark.parametrize("held_out", [True, False])
def test_better_teachers_weigh_more_and_one_below_the_student_not_at_all(held_out):
    noises = 0.4, 0.8, 3.0, 1.5  # the last is the student's
    train = examples(noises)
    committee = fit_committee(train, examples(noises) if held_out else None, 5, [False] * 3)
    best, second, worst = committee.shares.tolist()
    assert best > second > worst == 0
    new = examples(noises[:3], 3000)
    right = (committee.logits(new.vectors).argmax(1) == new.labels).sum()
    assert right > (committee.heads[0].logits(new.vectors[0]).argmax(1) == new.labels).sum()
    assert committee.targets(new.vectors).shape == (3000, WIDTH)
