"""The threshold for "not in the catalogue"."""

from pathlib import Path

import pytest
import torch

from ensemble_plugins.app.jobs.retrieval.rejection import BestScores
from ensemble_plugins.retrieval import Gallery


def test_the_errors_are_those_of_a_naive_search_and_the_threshold_balances_them():
    labels = torch.arange(60) // 6
    vectors = torch.nn.functional.normalize(torch.randn(10, 8)[labels] + 0.6 * torch.randn(60, 8))
    every = torch.ones(60, dtype=torch.bool)
    best = BestScores.of(vectors, labels, every, every, torch.arange(60))
    threshold, accepts, rejects = best.balanced_threshold(), 0, 0
    for query in range(60):
        found = [j for j in range(60) if j != query and vectors[j] @ vectors[query] >= threshold]
        accepts += any(labels[j] != labels[query] for j in found)
        rejects += all(labels[j] != labels[query] for j in found)
    wanted = {"false_accepts": accepts / 60, "false_rejects": rejects / 60}
    assert best.errors(threshold) == pytest.approx(wanted)
    assert abs(accepts - rejects) <= 1 < accepts


@pytest.mark.parametrize("all_data", [False, True])
def test_training_stores_a_threshold_that_a_gallery_uses(tiny, write_classes, all_data):
    write_classes(Path("products"), classes=14, images=4)
    options = {"calibrate": True, "model.base_loss.type": "ProxyAnchorLoss"}
    metrics = tiny(job="retrieval", data="products", options=options, all_data=all_data)
    assert ("false_accepts" in metrics) != all_data
    gallery = Gallery.create("shop", "run/final.pth")
    assert gallery.threshold == pytest.approx(metrics["calibration"]["threshold"])
    gallery.add("products")
    (record,) = gallery.search(["products/class0/0.png"], k=56, threshold="auto")
    assert 0 < len(record["neighbours"]) < 56
