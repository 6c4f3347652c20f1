"""Redrawn members as a PML loss, and the whitening that follows them."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning import miners, trainers
from torch import nn

import ensemble_plugins
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.core.split_head import draw_order
from ensemble_plugins.retrieval import BIEREmbedder, SplitHeadLoss, evaluate, whiten

DEFAULT = "retrieval/ensemble_resnet18"
TINY = {
    "model.name": "test_resnet",
    "model.pretrained": False,
    "model.embedding_size": 24,
    "train_dataloader.dataset.size": 32,
    "test_dataloader.dataset.size": 32,
    "train_dataloader.batch_size": 8,
    "train_dataloader.sampler.images": 24,
    "train_cfg.max_epochs": 2,
    "amp": False,
}


def clusters(classes, nuisance):
    """Classes that differ in 8 channels, and vary far more in the other 8."""
    labels = torch.arange(8 * classes) % classes
    telling = torch.randn(classes, 8)[labels] + 0.1 * torch.randn(len(labels), 8)
    return torch.cat([telling, nuisance * torch.randn(len(labels), 8)], dim=1), labels


def recall(vectors, labels):
    return evaluate(vectors.detach(), labels, ks=(1,))["recall@1"]


def test_the_loss_is_that_of_each_drawn_group_whatever_the_features_length():
    loss, features, labels = SplitHeadLoss(5, 128), torch.randn(6, 128), torch.arange(6) % 5
    torch.manual_seed(1)
    groups, scaled = draw_order(128, features.device).chunk(2), F.normalize(features) * 32**0.5
    members = [2 * scaled[:, own] @ loss.weight[:, own].T for own in groups]
    expected = sum(F.cross_entropy(each, labels, label_smoothing=0.1) for each in members) / 2
    torch.manual_seed(1)
    torch.testing.assert_close(loss(9 * features, labels), expected)
    assert loss(features, labels) != expected
    assert loss(features[:0], labels[:0]) == 0
    with pytest.raises(ValueError, match="set embedding_size"):
        loss(features[:, :64], labels)


def test_it_trains_any_trunk_in_the_stock_trainer():
    inputs, labels = clusters(12, 3)
    trunk, loss = nn.Linear(16, 32), SplitHeadLoss(12, 32)
    before = recall(trunk(inputs), labels)
    trainers.MetricLossOnly(
        models={"trunk": trunk},
        optimizers={
            "trunk_optimizer": torch.optim.Adam(trunk.parameters(), lr=0.02),
            "metric_loss_optimizer": torch.optim.Adam(loss.parameters(), lr=0.02),
        },
        batch_size=32,
        loss_funcs={"metric_loss": loss},
        mining_funcs={"tuple_miner": miners.MultiSimilarityMiner()},
        dataset=list(zip(inputs, labels.tolist(), strict=True)),
        dataloader_num_workers=0,
        data_device=torch.device("cpu"),
    ).train(num_epochs=30)
    assert before < 0.5 < 0.9 < recall(trunk(inputs), labels)


def test_whitening_with_labels_finds_new_classes_better_and_repeats():
    (seen, labels), (new, others) = clusters(30, 3), clusters(30, 3)
    blind, told = BIEREmbedder(16, [16]), BIEREmbedder(16, [16])
    whiten(blind, seen + 5)
    whiten(told, seen + 5, 7 * labels)
    assert recall(told(new + 5), others) > recall(blind(new + 5), others) + 0.2
    first = told(new).detach()
    whiten(told, seen + 5, labels)
    assert F.cosine_similarity(told(new), first).min() > 0.99


@pytest.mark.parametrize("change", [{}, {"validate": True}, {"merge.members": 2}], ids=str)
def test_the_default_config_stores_the_embedder_of_its_last_weights(cli, write_classes, change):
    write_classes(Path("data"), classes=16, images=4)
    options = {**TINY, "model.dropped_blocks": 0, **change}
    ensemble_plugins.train(DEFAULT, data="data", work_dir="run", cfg_options=options)
    weight = Checkpoint.read(Path("run/final.pth")).state_dict["embedder.weights.0"]
    assert not torch.allclose(weight @ weight.T, torch.eye(24), atol=0.05)  # as it was drawn
    cli("export", "run/final.pth", "exported")
    photo = "data/class0/0.png"
    vectors = [
        cli.json("predict", model, photo)["vector"] for model in ("run/final.pth", "exported")
    ]
    torch.testing.assert_close(*map(torch.tensor, vectors))
    assert json.loads(Path("run/metrics.json").read_text())["recall@1"] > 0.7


def test_a_catalogue_of_single_photos_trains_and_a_vast_one_needs_no_classifier(
    cli, write_classes, monkeypatch
):
    write_classes(Path("data"), classes=16, images=1)
    for most, has_classifier in (20_000, True), (3, False):
        monkeypatch.setattr("ensemble_plugins.app.jobs.retrieval.model._MOST_CLASSES", most)
        with pytest.warns(UserWarning, match="has one photo"):
            metrics = ensemble_plugins.train(
                DEFAULT, data="data", work_dir=f"run{most}", cfg_options=TINY
            )
        weights = Checkpoint.read(Path(f"run{most}/final.pth")).state_dict
        assert ("criterion.weight" in weights) == has_classifier
        assert metrics["recall@1"] > 0.3
