from itertools import combinations, permutations

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ensemble_plugins.core import diversity
from ensemble_plugins.core.partition import member_slices, split_sizes

SIZES = st.lists(st.integers(1, 9), min_size=2, max_size=5)


@given(SIZES)
def test_activation_loss_equals_a_loop_over_pairs(sizes):
    members = [torch.randn(3, size).double() for size in sizes]
    terms = [a.square().sum(1) * b.square().sum(1) for a, b in combinations(members, 2)]
    raw = diversity.activation_loss(members, per_dimension=False)
    torch.testing.assert_close(raw, torch.stack(terms).mean())
    scaled = [t / (a * b) for t, (a, b) in zip(terms, combinations(sizes, 2), strict=True)]
    torch.testing.assert_close(diversity.activation_loss(members), torch.stack(scaled).mean())


def test_disagreement_is_minus_the_cross_entropy_between_members():
    logits = torch.randn(3, 5, 4)
    terms = [F.cross_entropy(b, a.softmax(1)) for a, b in permutations(logits, 2)]
    expected = -torch.stack(terms).mean()
    torch.testing.assert_close(diversity.disagreement_loss(logits), expected, atol=0.01, rtol=0)


def test_disagreement_is_bounded_below():
    assert diversity.disagreement_loss(1e4 * torch.eye(4)[:, None]) >= -torch.tensor(4001.0).log()


@pytest.mark.parametrize("absolute", [False, True])
def test_correlation_loss_equals_a_loop(absolute):
    logits = torch.randn(4, 5, 3)
    deviations = logits.softmax(2) - logits.mean(0).softmax(1)
    products = torch.stack([a * b for a, b in permutations(deviations, 2)])
    expected = (products.abs() if absolute else products).sum(0).mean()
    torch.testing.assert_close(diversity.correlation_loss(logits, absolute=absolute), expected)


def test_a_step_helps_the_regressors_and_makes_the_members_resist():
    adversaries = diversity.Adversaries([4, 6])
    members = [torch.randn(16, size, requires_grad=True) for size in (4, 6)]
    before = adversaries(members)
    before.backward()
    assert adversaries([member - 0.1 * member.grad for member in members]) > before
    torch.optim.SGD(adversaries.parameters(), lr=0.1).step()
    assert adversaries(members) < before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "loss", [diversity.activation_loss, diversity.disagreement_loss, diversity.correlation_loss]
)
def test_half_precision_values_of_30_give_the_float32_loss(loss, dtype):
    values = 30 * torch.randn(3, 4, 64).sign()
    torch.testing.assert_close(loss(values.to(dtype)), loss(values))


@given(st.integers(50, 600), SIZES, st.floats(0, 2))
def test_members_cover_every_channel(width, shares, overlap):
    assert sum(split_sizes(width, shares)) == width
    parts = member_slices(width, shares, overlap)
    assert {channel for part in parts for channel in range(part.start, part.stop)} == set(
        range(width)
    )


@given(SIZES)
def test_the_adversarial_loss_is_the_mean_over_each_pairs_own_regressor(sizes):
    adversaries = diversity.Adversaries(sizes)
    members = [torch.randn(5, size) for size in sizes]

    def apply(layer, inputs):
        rows = layer.weight / layer.weight.norm(dim=1, keepdim=True)
        return inputs @ rows.T + layer.bias / max(1, layer.bias.norm())

    terms = []
    for index, (m, n) in enumerate(adversaries.pairs):
        adversaries.output[index].bias.data *= 1 + index  # some beyond unit norm
        hidden = apply(adversaries.hidden[index], members[n]).relu()
        terms.append(
            -(members[m] * apply(adversaries.output[index], hidden)).square().mean().item()
        )
    assert adversaries(members).item() == pytest.approx(sum(terms) / max(1, len(terms)), abs=1e-4)
