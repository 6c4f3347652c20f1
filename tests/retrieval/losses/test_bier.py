import copy

import pytest
import torch
from pytorch_metric_learning import losses, miners, reducers, testers, trainers
from torch import nn

from ensemble_plugins.retrieval import (
    ActivationLoss,
    AdversarialLoss,
    BIEREmbedder,
    BIERLoss,
    BinomialDevianceLoss,
    BoostingMiner,
    RecallCalculator,
    diversify,
    evaluate,
    whiten,
)

LABELS = torch.arange(12) // 3
BASES = [
    BinomialDevianceLoss,
    losses.MultiSimilarityLoss,
    losses.TripletMarginLoss,
    losses.CircleLoss,
]
NO_PAIRS = (torch.zeros(0, dtype=torch.long),) * 4


@pytest.fixture
def embedder():
    return BIEREmbedder(16, (4, 8, 12))


def gradient(value, embedder):
    return torch.autograd.grad(value, embedder.weights[0], retain_graph=True)[0]


@pytest.mark.parametrize("diversity", ["activation", "adversarial"])
def test_diversity_reaches_the_embedder_and_not_the_trunk(embedder, diversity):
    features = torch.randn(12, 16, requires_grad=True)
    vectors = embedder(features)
    plain = BIERLoss(embedder, diversity="none")(vectors, LABELS)
    diverse = BIERLoss(embedder, diversity=diversity)(vectors, LABELS)
    assert not torch.allclose(gradient(plain, embedder), gradient(diverse, embedder))
    to_trunk = [torch.autograd.grad(v, features, retain_graph=True)[0] for v in (plain, diverse)]
    torch.testing.assert_close(*to_trunk)


def test_the_loss_does_not_own_the_embedder(embedder):
    assert not list(BIERLoss(embedder).parameters())
    assert not {*BIERLoss(embedder, diversity="adversarial").parameters()} & {
        *embedder.parameters()
    }


@pytest.mark.parametrize("kind", [ActivationLoss, AdversarialLoss])
def test_a_diversity_loss_works_alone_and_beside_a_stock_loss(embedder, kind):
    vectors, alone, stock = embedder(torch.randn(12, 16)), kind(embedder), losses.NTXentLoss()
    both = losses.MultipleLosses([stock, alone])(vectors, LABELS)
    torch.testing.assert_close(both, stock(vectors, LABELS) + alone(vectors))
    assert gradient(alone(vectors), embedder).any()


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize(
    ("labels", "pairs"),
    [
        (torch.arange(12), None),
        (torch.zeros(12).long(), None),
        (LABELS, NO_PAIRS),
        (LABELS[:1], None),
    ],
    ids=["no positive", "one class", "nothing mined", "one image"],
)
def test_degenerate_batches_give_finite_gradients(embedder, base, labels, pairs):
    value = BIERLoss(embedder, base())(embedder(torch.randn(len(labels), 16)), labels, pairs)
    assert value.isfinite()
    assert gradient(value, embedder).isfinite().all()


@pytest.mark.parametrize("base", BASES)
def test_nothing_left_gives_a_zero_with_a_graph(embedder, base):
    value = BIERLoss(embedder, base(), "none")(embedder(torch.randn(12, 16)), LABELS, NO_PAIRS)
    assert value == 0
    assert not gradient(value, embedder).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("diversity", ["activation", "adversarial"])
def test_autocast_stays_close_to_float32(embedder, dtype, diversity):
    loss, features = BIERLoss(embedder, diversity=diversity), 30 * torch.randn(12, 16)
    expected = loss(embedder(features), LABELS)
    with torch.autocast("cpu", dtype):
        actual = loss(embedder(features), LABELS)
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0)
    assert gradient(actual, embedder).isfinite().all()


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize(
    "miner", [miners.MultiSimilarityMiner, miners.BatchHardMiner, BoostingMiner]
)
def test_miners_and_references_act_as_on_the_stock_loss(base, miner):
    embedder = BIEREmbedder(16, [8])
    vectors, references = embedder(torch.randn(12, 16)), embedder(torch.randn(9, 16))
    against = references, LABELS[:9]
    arguments = vectors, LABELS, miner()(vectors, LABELS, *against), *against
    torch.testing.assert_close(BIERLoss(embedder, base())(*arguments), base()(*arguments))


def test_a_reducer_applies_to_every_member(embedder):
    vectors, base = embedder(torch.randn(12, 16)), losses.MultiSimilarityLoss()
    summed = BIERLoss(embedder, base, "none", reducer=reducers.SumReducer())(vectors, LABELS)
    torch.testing.assert_close(summed, 12 * BIERLoss(embedder, base, "none")(vectors, LABELS))


@pytest.mark.parametrize("base", BASES)
def test_cross_batch_memory_adds_earlier_batches(embedder, base):
    loss = BIERLoss(embedder, base())
    memory = losses.CrossBatchMemory(loss, 24, memory_size=36)
    memory(embedder(torch.randn(12, 16)), LABELS).backward()
    vectors = embedder(torch.randn(12, 16))
    value = memory(vectors, LABELS)
    assert not torch.isclose(value, loss(vectors, LABELS))
    assert gradient(value, embedder).isfinite().all()


def test_parameters_that_no_optimiser_holds_are_reported(embedder):
    loss, vectors = BIERLoss(embedder, diversity="adversarial"), embedder(torch.randn(12, 16))
    with pytest.warns(UserWarning, match="Give loss_fn.parameters"):
        list(map(loss, [vectors] * 100, [LABELS] * 100))


def test_diversify_lowers_the_diversity_loss(embedder):
    features, loss = torch.randn(200, 16) + 1, ActivationLoss(embedder)
    before = loss(embedder(features))
    diversify(embedder, features)
    assert loss(embedder(features)) < 0.6 * before


def test_whiten_shrinks_a_dominant_direction(embedder):
    features = torch.randn(500, 16) + 3 * torch.randn(500, 1)
    before = evaluate(embedder(features), torch.arange(500) // 2)["feature_correlation"]
    whiten(embedder, features)
    assert (
        evaluate(embedder(features), torch.arange(500) // 2)["feature_correlation"] < 0.85 * before
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda e: BIEREmbedder(8, (4, 0)), "each of sizes"),
        (lambda e: BIEREmbedder(8, members=65), "from 1 to 64"),
        (lambda e: BIEREmbedder((8, 8), members=3), "2 parts for 3 members"),
        (lambda e: e(torch.zeros(2, 5)), "head_hidden_size"),
        (lambda e: BIERLoss(e, diversity="dropout"), "unknown diversity 'dropout'"),
        (lambda e: BIERLoss(e, weighting="gentle"), "not defined for MultiSimilarityLoss"),
        (lambda e: BIERLoss(e, losses.ArcFaceLoss(4, 9)), "embedding_size=24"),
        (lambda e: BIEREmbedder(16, (12, 8, 4)).load_state_dict(e.state_dict()), "use those sizes"),
    ],
)
def test_bad_settings_are_explained(embedder, build, message):
    with pytest.raises(ValueError, match=message):
        build(embedder)


def test_the_stock_trainer_and_tester(embedder):
    labels = torch.arange(96) % 8
    data = list(zip(torch.randn(8, 16)[labels] + torch.randn(96, 16), labels.tolist(), strict=True))

    def train(**options):
        torch.manual_seed(0)
        trunk, head = nn.Linear(16, 16), copy.deepcopy(embedder)
        loss = BIERLoss(head, **options)
        optimiser = torch.optim.Adam([*trunk.parameters(), *head.parameters()], lr=0.01)
        trainers.MetricLossOnly(
            models={"trunk": trunk, "embedder": head},
            optimizers={"trunk_optimizer": optimiser},
            batch_size=32,
            loss_funcs={"metric_loss": loss},
            mining_funcs={"tuple_miner": BoostingMiner()},
            dataset=data,
            dataloader_num_workers=0,
            data_device=torch.device("cpu"),
        ).train(num_epochs=10)
        return trunk, head

    def recall(trunk, head):
        tester = testers.GlobalEmbeddingSpaceTester(
            accuracy_calculator=RecallCalculator(),
            dataloader_num_workers=0,
            data_device=torch.device("cpu"),
        )
        return tester.test({"val": data}, 0, trunk, head)["val"]["recall_at_1_level0"]

    trunk, head = train()
    assert recall(trunk, head) > recall(nn.Identity(), embedder)
    assert torch.equal(train()[1].weights[0], head.weights[0])
    for without in ({"diversity": "none"}, {"weighting": "none"}):
        assert not torch.allclose(train(**without)[1].weights[0], head.weights[0], atol=1e-3)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("symmetric", [True, False])
def test_two_views_train_under_the_self_supervised_loss(embedder, symmetric, ranks, monkeypatch):
    first, second = (embedder(view) for view in torch.randn(2, 12, 16))
    loss, labels = BIERLoss(embedder, losses.NTXentLoss()), torch.arange(12)
    expected = loss(first, labels, ref_emb=second, ref_labels=labels.clone())
    if symmetric:
        expected = loss(torch.cat([first, second]), labels.repeat(2))
    monkeypatch.setattr("ensemble_plugins.retrieval.losses.diversity.world_size", lambda: ranks)
    torch.testing.assert_close(losses.SelfSupervisedLoss(loss, symmetric)(first, second), expected)
