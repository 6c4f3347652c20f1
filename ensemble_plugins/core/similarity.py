"""Distilling an embedding through a batch's similarities, which need no common size or rotation."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_MARGIN, _NEIGHBOUR_TEMPERATURE = 1.0, 0.1


def join_embeddings(embeddings: Sequence[Tensor]) -> Tensor:
    """Return unit vectors whose cosine is the mean of the cosines of ``(batch, width)`` tensors.

    >>> join_embeddings([torch.tensor([[3.0, 4.0]]), torch.tensor([[2.0]])])
    tensor([[0.4243, 0.5657, 0.7071]])
    """
    return torch.cat([F.normalize(part) for part in embeddings], dim=1) / len(embeddings) ** 0.5


def _cosines(embeddings: Tensor) -> Tensor:
    unit = F.normalize(embeddings)
    return unit @ unit.T


def squared_similarity_errors(student: Tensor, teacher: Tensor) -> Tensor:
    """Return (s_ij - t_ij)² for the cosines of two ``(batch, width)`` tensors, of any widths."""
    return (_cosines(student) - _cosines(teacher)).square()


def neighbour_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return KL(teacher ‖ student) of each image's softmax over its cosines to the others."""
    if (count := len(student)) < 3:
        return 0 * student.sum()

    def log_shares(embeddings: Tensor) -> Tensor:
        others = _cosines(embeddings).flatten()[1:].view(count - 1, count + 1)[:, :-1]
        return (others.reshape(count, count - 1) / _NEIGHBOUR_TEMPERATURE).log_softmax(1)

    return F.kl_div(
        log_shares(student), log_shares(teacher), reduction="batchmean", log_target=True
    )


def relaxed_contrastive_terms(student: Tensor, teacher: Tensor, sigma: float) -> Tensor:
    """Return w·r² + (1 - w)·max(0, 1 - r)² for each pair, shape ``(batch, batch)``.

    The soft label is w = exp(-‖t_i - t_j‖² / ``sigma``), and r is the student's distance over the
    mean of its row. Both embeddings are scaled to unit length first.
    """
    labels = torch.exp((2 * _cosines(teacher) - 2) / sigma)
    others = 1 - torch.eye(len(student), dtype=student.dtype, device=student.device)
    # The root has no finite derivative at equal vectors.
    distances = (2 - 2 * _cosines(student)).clamp(min=1e-8).sqrt() * others
    relative = distances / distances.mean(1, keepdim=True).clamp(min=1e-8)
    return labels * relative.square() + (1 - labels) * F.relu(_MARGIN - relative).square()
