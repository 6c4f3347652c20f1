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


def test_a_teacher_is_judged_only_on_the_images_that_it_has_not_seen():
    noises = 3.0, 0.8, 1.5
    train, held = examples(noises), examples(noises)
    seen = torch.zeros(3, 300, dtype=torch.bool)
    train = train._replace(seen=seen.index_fill(0, torch.tensor(0), True))
    train.vectors[0][:] = F.one_hot(train.labels, 8)
    seen[0, :200], held.vectors[0][:200] = True, train.vectors[0][:200]
    committee = fit_committee(train, held._replace(seen=seen), 5, [False] * 2)
    right = committee.heads[0].logits(held.vectors[0][200:]).argmax(1) == held.labels[200:]
    assert committee.accuracies[0] == right.double().mean().item() < 0.4
    assert committee.shares.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("noises", "shares"),
    [((0.1, 0.8, 1.5), [0, 1]), ((0.1, 3.0, 1.0), [1, 0]), ((3.0, 3.0, 0.5), [0, 0])],
)
def test_a_teacher_that_saw_every_image_gives_way_to_a_proven_one(noises, shares):
    seen = torch.tensor([True, False, False])[:, None].expand(3, 300)
    committee = fit_committee(examples(noises)._replace(seen=seen), None, 5, [False] * 2)
    assert committee.shares.tolist() == shares
    assert committee.accuracies[0] is None
    assert (committee.accuracies[-1] is None) == bool(shares[0])


def test_other_classes_judge_the_networks_that_saw_all_the_training_images():
    seen = torch.tensor([True, False, True])[:, None].expand(3, 300)
    train, others = examples((0.1, 0.8, 0.1))._replace(seen=seen), examples((3.0, 0.8, 1.5))
    committee = fit_committee(train, None, 5, [False] * 2, other_classes=others)
    assert committee.shares.tolist() == [0, 1]
    assert committee.accuracies[0] < committee.accuracies[2] < committee.accuracies[1]


@pytest.mark.parametrize("held_out", [True, False])
def test_fifty_thousand_classes_are_weighed_without_a_score_for_each(held_out, monkeypatch):
    monkeypatch.setattr("ensemble_plugins.teachers.committee._MOST_SCORES", 2**17)
    labels, centres = torch.arange(100_000) // 2, torch.randn(50_000, 32)
    train, held = (
        Examples([centres[labels] + n * torch.randn(100_000, 32) for n in (0.1, 9, 1)], labels)
        for _ in range(2)
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        committee = fit_committee(train, held if held_out else None, 50_000, [False] * 2)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 2**24
    assert committee.shares.tolist() == [1, 0]
    assert committee.accuracies[0] > (0.2 if held_out else 0.5)
