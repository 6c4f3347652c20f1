import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ensemble_plugins.core.grid import block_scores, count_blocks, margin_loss


@given(st.integers(1, 7), st.integers(1, 7), st.integers(1, 3))
def test_blocks_sum_to_the_template(height, width, block_size):
    windows, templates = torch.randn(2, 4, 3, height, width).double()
    bias, offsets = torch.randn(4), torch.randn(4, count_blocks(height, width, block_size))
    scores = block_scores(windows, templates, bias.double(), offsets.double(), block_size)
    torch.testing.assert_close(scores.sum(1), (windows * templates).sum((1, 2, 3)) + bias)


def test_a_block_sees_its_own_cells_alone():
    windows = torch.arange(9.0).view(1, 1, 3, 3)
    scores = block_scores(windows, torch.ones_like(windows), torch.zeros(1), torch.zeros(1, 4), 2)
    assert scores.tolist() == [[0 + 1 + 3 + 4, 2 + 5, 6 + 7, 8]]


def test_the_hinge_has_the_published_margin():
    scores, signs = torch.randn(6, 4), torch.tensor([1.0, -1.0] * 3)
    expected = F.relu(1 / 4 - signs[:, None] * scores).sum(1)
    torch.testing.assert_close(margin_loss(scores, signs), expected)
