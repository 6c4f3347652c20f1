from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from sklearn.metrics import average_precision_score

from ensemble_plugins.app.jobs.retrieval.metric import RetrievalMetric
from ensemble_plugins.retrieval import RecallCalculator, evaluate
from ensemble_plugins.retrieval.search import ranking

STOCK = {
    "recall@1": "precision_at_1",
    "map@r": "mean_average_precision_at_r",
    "r_precision": "r_precision",
}


@given(st.integers(0, 99), st.booleans())
def test_the_metrics_are_those_of_the_stock_calculator(seed, separate):
    torch.manual_seed(seed)
    queries, labels = F.normalize(torch.randn(40, 6)), torch.randint(12, (40,))
    gallery = (F.normalize(torch.randn(30, 6)), torch.randint(10, (30,))) if separate else ()
    ours = evaluate(
        queries, labels, **dict(zip(("gallery", "gallery_labels"), gallery, strict=False))
    )
    stock = AccuracyCalculator(include=tuple(STOCK.values())).get_accuracy(
        queries, labels, *gallery
    )
    assert [ours[key] for key in STOCK] == pytest.approx([stock[key] for key in STOCK.values()])
    recalls = RecallCalculator().get_accuracy(queries, labels, *gallery)
    for k in (1, 2, 4, 8):
        assert ours[f"recall@{k}"] == pytest.approx(recalls[f"recall_at_{k}"])


def test_recall_on_a_worked_example_with_k_beyond_the_gallery():
    angles = torch.tensor([0.0, 0.1, 0.3, 1.0, 3.0])
    vectors = torch.stack([angles.cos(), angles.sin()], 1)
    scores = evaluate(vectors, ["a", "b", "a", "b", "alone"], ks=(1, 2, 100))
    assert [scores[f"recall@{k}"] for k in (1, 2, 100)] == [0, 0.75, 1]
    assert (scores["queries"], scores["queries_without_match"]) == (4, 1)
    calculated = RecallCalculator((2, 100)).get_accuracy(vectors, torch.tensor([0, 1, 0, 1, 2]))
    assert (calculated["recall_at_2"], calculated["recall_at_100"]) == (0.75, 1)


def test_a_query_is_left_out_by_its_id_and_not_by_its_rank():
    assert evaluate(torch.eye(2).repeat_interleave(2, 0), [0, 1, 0, 1])["recall@1"] == 0


def test_each_member_is_scored_alone():
    vectors, labels = torch.randn(30, 12), torch.arange(30) % 5
    scores = evaluate(vectors, labels, sizes=(4, 8))
    assert scores["member2_recall@4"] == evaluate(vectors[:, 4:], labels)["recall@4"]
    twice = evaluate(vectors.repeat(1, 2), labels, sizes=(12, 12))
    assert twice["member_correlation"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("vectors", "labels", "message"),
    [
        (torch.eye(3), [0, 0], "one label each"),
        (torch.eye(3) / 0, [0, 0, 0], "NaN"),
        (torch.eye(3), [0, 1, 2], "no query has a relevant item"),
    ],
)
def test_bad_input_is_explained(vectors, labels, message):
    with pytest.raises(ValueError, match=message):
        evaluate(vectors, labels)


@given(st.integers(0, 99), st.booleans(), st.booleans(), st.integers(1, 500))
def test_the_scores_are_those_of_a_full_sort_by_the_rule_of_market_1501(
    seed, separate, has_cameras, at_once
):
    torch.manual_seed(seed)
    asked = torch.randn(23, 5), torch.randint(-1, 5, (23,)), torch.randint(3, (23,))
    held = torch.randn(37, 5), torch.randint(-1, 6, (37,)), torch.randint(3, (37,))
    held, precisions, firsts = held if separate else asked, [], []
    for number, (vector, label, camera) in enumerate(zip(*asked, strict=True)):
        kept, same = (torch.arange(len(held[0])) != number) | separate, held[1] == label
        if has_cameras:
            kept &= (held[1] != -1) & ~(same & (held[2] == camera))
        if (same := same[kept]).any():
            scores = F.cosine_similarity(held[0], vector[None])[kept]
            precisions.append(average_precision_score(same, scores))
            firsts.append(same[scores.argmax()].item())
    given = {"cameras": asked[2]} if has_cameras else {}
    names = ("gallery", "gallery_labels", "gallery_cameras")[: 2 + has_cameras]
    given |= dict(zip(names, held, strict=False)) if separate else {}
    with mock.patch.object(ranking, "_SCORES_AT_ONCE", at_once):
        ours = evaluate(*asked[:2], **given)
    assert (ours["map"], ours["recall@1"]) == pytest.approx((np.mean(precisions), np.mean(firsts)))
    assert ours["queries"] == len(firsts)


def test_equal_vectors_earn_nothing():
    scores = evaluate(torch.ones(6, 4), list("aabbcc"))
    assert (scores["recall@4"], scores["map"]) == (0, pytest.approx(1 / 5))


def test_cameras_on_one_side_alone_are_refused():
    vectors, labels = torch.eye(2), [0, 1]
    with pytest.raises(ValueError, match="gallery_cameras"):
        evaluate(vectors, labels, gallery=vectors, gallery_labels=labels, cameras=[0, 1])


def test_autocast_does_not_change_the_ranking():
    vectors, labels = 5 + torch.randn(50, 8), torch.arange(50) % 5
    with torch.autocast("cpu", torch.bfloat16):
        inside = evaluate(vectors, labels)
    assert inside["map@r"] == evaluate(vectors, labels)["map@r"]


@pytest.mark.parametrize(
    ("gallery", "expected"),
    [(None, {"a": 2 / 3, "b": 1.0}), ([0, 3], {"a": 0.5, "b": 1.0})],
)
def test_each_class_with_a_match_has_its_recall(gallery, expected):
    angles, labels = torch.tensor([0.0, 0.1, 1.3, 1.0, 1.05, 3.0]), [0, 0, 0, 1, 1, 2]
    vectors, metric = torch.stack([angles.cos(), angles.sin()], dim=1), RetrievalMetric()
    metric.dataset_meta, metric.sizes = {"classes": ["a", "b", "alone"]}, (2,)
    roles = [(i not in gallery, i in gallery) if gallery else (True, True) for i in range(6)]
    metric.compute_metrics([(vectors[i], labels[i], *roles[i], i, f"{i}.png") for i in range(6)])
    assert metric.per_class == pytest.approx(expected)
