"""Grid loss: every block of a detection template must tell object from background alone."""

import torch.nn.functional as F
from torch import Tensor

from ensemble_plugins.core.checks import check_choice

MARGIN_LOSSES = ("hinge", "logistic")


def count_blocks(height: int, width: int, block_size: int) -> int:
    """Return how many blocks cover a template. Those at the edge may be smaller.

    >>> count_blocks(3, 3, block_size=2)
    4
    """
    return -(-height // block_size) * -(-width // block_size)


def block_scores(
    windows: Tensor, templates: Tensor, bias: Tensor, offsets: Tensor, block_size: int
) -> Tensor:
    """Score each block of each window against that window's template.

    Args:
        windows: ``(samples, channels, height, width)``.
        templates: the same shape.
        bias: the whole template's, ``(samples,)``.
        offsets: how the blocks divide the bias, ``(samples, blocks)``. Their mean is removed, so
            the blocks always sum to the template's score and export can drop them.
        block_size: the side of a block, in cells.

    Returns:
        ``(samples, blocks)``, in float32 or better.
    """
    cells = (windows * templates).sum(1, keepdim=True, dtype=templates.dtype)
    return pool_blocks(cells, bias, offsets, block_size)


def pool_blocks(cells: Tensor, bias: Tensor, offsets: Tensor, block_size: int) -> Tensor:
    """Do the rest of :func:`block_scores`, from each cell's score, ``(samples, 1, h, w)``."""
    sums = F.avg_pool2d(cells, block_size, ceil_mode=True, divisor_override=1).flatten(1)
    return sums + bias[:, None] / sums.shape[1] + offsets - offsets.mean(1, keepdim=True)


def margin_loss(
    scores: Tensor, signs: Tensor, kind: str = "hinge", visible: Tensor | None = None
) -> Tensor:
    """Return each sample's loss, summed over its blocks, shape ``(samples,)``.

    ``scores`` is ``(samples, blocks)`` and ``signs`` is ``(samples,)``, +1 for an object and -1
    for background. A block is judged as if all N scored as it does, which for the hinge is the
    published margin of 1 / N. A whole template is the case of one block. Blocks that are not
    ``visible``, a mask like ``scores``, add no loss, and N counts only the visible ones.

    >>> import torch
    >>> margin_loss(torch.tensor([[1.5, 0.25]]), torch.tensor([1.0]))
    tensor([0.2500])
    """
    check_choice("margin loss", kind, MARGIN_LOSSES)
    count = scores.shape[1] if visible is None else visible.sum(1, keepdim=True).clamp(min=1)
    margins = signs[:, None] * scores * count
    losses = F.relu(1 - margins) if kind == "hinge" else F.softplus(-margins)
    return losses.mean(1) if visible is None else (losses * visible / count).sum(1)
