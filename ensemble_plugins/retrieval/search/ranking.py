"""Where each query's matches come in an exact search by cosine, a few queries at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_SCORES_AT_ONCE = 1 << 25
_MATCHES_AT_ONCE = 1 << 21


class Items(NamedTuple):
    """The queries or the gallery. All three tensors are on the CPU, with a row for each item."""

    vectors: Tensor
    labels: Tensor
    cameras: Tensor
    """A match from the query's own camera is left out. An item that is its own camera, as where
    there are none, is thus left out only of its own results."""


def _count_at_least(scores: Tensor, limits: Tensor) -> np.ndarray:
    """Return how many of each row's scores reach each of that row's limits."""
    if scores.is_cuda:
        return (scores.shape[1] - torch.searchsorted(scores.sort().values, limits)).cpu().numpy()
    counts = np.empty(limits.shape, np.int64)
    for row, own, result in zip(scores.numpy(), limits.numpy(), counts, strict=True):
        rivals = np.sort(row[row >= own.min()])  # few, for a good embedding
        result[:] = len(rivals) - rivals.searchsorted(own)
    return counts


def match_ranks(
    queries: Items, gallery: Items, device: torch.device, *, first_only: bool = False
) -> Iterator[np.ndarray]:
    """Yield the ranks from 1 of the matches of a run of queries, ``(queries, most matches)``.

    Each row rises, and ends in infinities where the query has fewer matches. A match ranks behind
    any other item with the same score, so equal vectors earn nothing.
    """
    labels, by_label = gallery.labels.sort()
    starts, ends = (torch.searchsorted(labels, queries.labels, right=end) for end in (False, True))
    widest = max(1, int((ends - starts).max()))
    at_once = max(1, min(_SCORES_AT_ONCE // len(labels), _MATCHES_AT_ONCE // widest))
    held = gallery.vectors.to(device)
    lengths = held.norm(dim=1).clamp_min(1e-12)  # a unit copy would double the memory
    buffer = held.new_empty(min(at_once, len(starts)), len(held))
    for rows in torch.arange(len(starts)).split(at_once):
        with torch.autocast(device.type, enabled=False):
            asked = F.normalize(queries.vectors[rows].to(device))
            scores = torch.mm(asked, held.T, out=buffer[: len(rows)]).div_(lengths)
        places = starts[rows, None] + torch.arange(widest)
        is_same = places < ends[rows, None]
        items = by_label[places.clamp_max(len(labels) - 1)]
        is_match = is_same & (gallery.cameras[items] != queries.cameras[rows, None])
        found = scores.gather(1, items.to(device)).masked_fill_(~is_match.to(device), -torch.inf)
        found = found.amax(1, keepdim=True) if first_only else found.sort(descending=True).values
        scores[is_same.nonzero()[:, 0], items[is_same]] = -torch.inf
        is_absent = found.isinf()
        ahead = _count_at_least(scores, found.masked_fill(is_absent, torch.inf))
        yield np.where(is_absent.cpu().numpy(), np.inf, ahead + np.arange(1, found.shape[1] + 1))
