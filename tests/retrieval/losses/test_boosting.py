from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pytorch_metric_learning import distances, losses, miners, reducers

from ensemble_plugins.retrieval import (
    BIEREmbedder,
    BinomialDevianceLoss,
    BoostedLoss,
    BoostingMiner,
    SquaredContrastiveLoss,
)

SIZES = (4, 8, 12)
LABELS = torch.arange(12) // 3
PAIR_LOSSES = [
    BinomialDevianceLoss,
    SquaredContrastiveLoss,
    losses.ContrastiveLoss,
    losses.TripletMarginLoss,
    losses.MultiSimilarityLoss,
    losses.CircleLoss,
    losses.SupConLoss,
    losses.NTXentLoss,
]
CLASS_LOSSES = [
    losses.ProxyAnchorLoss,
    losses.ArcFaceLoss,
    losses.CosFaceLoss,
    losses.NormalizedSoftmaxLoss,
    losses.ProxyNCALoss,
]


def make(kind):
    return kind(4, sum(SIZES)) if kind in CLASS_LOSSES else kind()


def gradient(loss, embeddings, *arguments):
    embeddings = embeddings.clone().requires_grad_()
    return torch.autograd.grad(loss(embeddings, LABELS, *arguments), embeddings)[0]


def cosines(embeddings):
    return [F.normalize(m) @ F.normalize(m).T for m in embeddings.split(SIZES, 1)]


def deviance(s, positive):
    return F.softplus(-2 * (s - 0.5) * (1 if positive else -25))


def contrastive(s, positive):
    return (s - 1) ** 2 if positive else F.relu(s - 0.5)


def naive_boosting(embeddings, labels, pair_loss, rule):
    """Online boosting as it is published, one pair at a time."""
    matrices, sides = cosines(embeddings), {True: [], False: []}
    for i, j in permutations(range(len(labels)), 2):
        positive = bool(labels[i] == labels[j])
        cost, weight, running, slow, total = 1 if positive else -25, 1, 0, 0.5, 0
        for m, matrix in enumerate(matrices, 1):
            s = matrix[i, j]
            total = total + weight * pair_loss(s, positive)
            running = (1 - 2 / (m + 1)) * running + 2 / (m + 1) * s.detach()
            slow = slow + 0.06 * 2 * (s.detach() - 0.5) * cost
            weight = {
                "sigmoid": torch.sigmoid(-2 * (running - 0.5) * cost),
                "gentle": torch.sigmoid(-slow) * (1 if positive else 2),
                "derivative": torch.func.grad(pair_loss)(running, positive).abs(),
            }[rule]
        sides[positive].append(total)
    return sum(torch.stack(terms).mean() for terms in sides.values())


@pytest.mark.parametrize(
    ("base", "pair_loss", "rule"),
    [
        (BinomialDevianceLoss, deviance, "sigmoid"),
        (BinomialDevianceLoss, deviance, "gentle"),
        (BinomialDevianceLoss, deviance, "derivative"),
        (SquaredContrastiveLoss, contrastive, "derivative"),
    ],
)
def test_pair_weights_follow_the_published_algorithm(base, pair_loss, rule):
    embeddings = torch.randn(12, 24).double() + 1
    ours = BoostedLoss(SIZES, base(), rule)

    def naive(embeddings, labels):
        return naive_boosting(embeddings, labels, pair_loss, rule)

    torch.testing.assert_close(ours(embeddings, LABELS), naive(embeddings, LABELS))
    torch.testing.assert_close(gradient(ours, embeddings), gradient(naive, embeddings))


def test_a_later_member_trains_on_the_triplets_that_the_earlier_ones_miss():
    base = losses.TripletMarginLoss(
        0.01, distance=distances.CosineSimilarity(), reducer=reducers.MeanReducer()
    )
    embeddings = torch.randn(12, 24)
    a, p, n = miners.TripletMarginMiner(margin=9)(embeddings, LABELS)
    first, second, third = (s[a, n] - s[a, p] + 0.01 for s in cosines(embeddings))
    expected = first.relu() + (first > 0) * second.relu() + (first + 2 * second > 0) * third.relu()
    torch.testing.assert_close(BoostedLoss(SIZES, base)(embeddings, LABELS), expected.mean())


@pytest.mark.parametrize("kind", [losses.MultiSimilarityLoss, losses.NTXentLoss, losses.CircleLoss])
def test_the_last_member_gets_the_stock_gradient_at_the_deployed_vector(kind):
    def stock(embeddings, labels):
        members = zip(embeddings.split(SIZES, 1), (1 / 6, 1 / 3, 1 / 2), strict=True)
        return kind()(torch.cat([F.normalize(m) * share**0.5 for m, share in members], 1), labels)

    embeddings = torch.randn(12, 24).double()
    ours = gradient(BoostedLoss(SIZES, kind()), embeddings)
    expected = gradient(stock, embeddings) * 2  # the last member's share is a half
    torch.testing.assert_close(ours[:, 12:], expected[:, 12:])


@pytest.mark.parametrize("kind", PAIR_LOSSES + CLASS_LOSSES)
def test_one_member_is_the_stock_loss(kind):
    base, embeddings = make(kind), torch.randn(12, 24)
    torch.testing.assert_close(
        BoostedLoss([24], base)(embeddings, LABELS), base(embeddings, LABELS)
    )


@pytest.mark.parametrize("kind", PAIR_LOSSES + CLASS_LOSSES)
def test_earlier_members_steer_later_ones_and_not_the_reverse(kind):
    loss, embeddings = BoostedLoss(SIZES, make(kind)), torch.randn(12, 24) + 1
    other_first, other_last = embeddings.clone(), embeddings.clone()
    other_first[:, :4], other_last[:, 12:] = torch.randn(12, 4) + 1, torch.randn(12, 12)
    before = gradient(loss, embeddings)
    assert not torch.allclose(gradient(loss, other_first)[:, 4:], before[:, 4:], atol=1e-5)
    torch.testing.assert_close(gradient(loss, other_last)[:, :12], before[:, :12])


@pytest.mark.parametrize("kind", CLASS_LOSSES)
def test_each_member_has_proxies_of_its_own(kind):
    loss = BoostedLoss(SIZES, make(kind))
    loss(torch.randn(12, 24), LABELS).backward()
    assert [p.numel() for p in loss.parameters() if p.grad.any()] == [4 * size for size in SIZES]


@pytest.mark.parametrize("kind", [losses.AngularLoss, losses.VICRegLoss, torch.nn.MSELoss])
def test_a_loss_that_cannot_be_boosted_is_refused_by_name(kind):
    with pytest.raises(ValueError, match=f"{kind.__name__} cannot be boosted"):
        BoostedLoss(SIZES, kind())


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_the_inner_product_is_the_weighted_sum_of_the_members_cosines(sizes):
    embedder, features = BIEREmbedder(7, sizes), torch.randn(4, 7)
    members = map(F.normalize, embedder.activations(features).split(sizes, 1))
    expected = sum(m * (member @ member.T) for m, member in enumerate(members, 1))
    vectors = embedder(features)
    torch.testing.assert_close(vectors @ vectors.T, expected / sum(range(len(sizes) + 1)))


def test_the_miner_picks_the_pairs_on_the_wrong_side():
    angles = torch.tensor([0.0, 0.1, 2.0, 2.1])
    embeddings, labels = torch.stack([angles.cos(), angles.sin()], 1), torch.tensor([0, 0, 0, 1])
    a, p, b, n = (indices.tolist() for indices in BoostingMiner()(embeddings, labels))
    assert set(zip(a, p, strict=True)) == {(0, 2), (2, 0), (1, 2), (2, 1)}
    assert set(zip(b, n, strict=True)) == {(2, 3), (3, 2)}
