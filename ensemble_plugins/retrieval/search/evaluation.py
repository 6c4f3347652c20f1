"""Exact retrieval metrics, in memory that does not grow with the number of queries."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ensemble_plugins.core.boosting import split_members
from ensemble_plugins.core.checks import check_counts
from ensemble_plugins.core.measures import mean_correlation
from ensemble_plugins.retrieval.network.embedder import check_sizes
from ensemble_plugins.retrieval.search.neighbours import nearest

_ITEMS_FOR_CORRELATION = 1024


def _vectors(values: Any, labels: Any, name: str) -> tuple[Tensor, np.ndarray]:
    vectors = torch.as_tensor(values).detach().to("cpu", torch.float32)
    labels = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if vectors.ndim != 2 or labels.shape != vectors.shape[:1] or not vectors.numel():
        raise ValueError(
            f"expected {name} of shape (items, width) with one label each, got "
            f"{tuple(vectors.shape)} and labels of shape {labels.shape}"
        )
    if not torch.stack(vectors.aminmax()).isfinite().all():
        raise ValueError(f"the {name} hold NaN or infinity: check that training did not diverge")
    return vectors, labels


def _ranking_metrics(
    queries: Tensor,
    gallery: Tensor,
    labels: tuple[np.ndarray, np.ndarray],
    ks: Sequence[int],
    device: torch.device,
    *,
    at_r: bool,
) -> dict[str, float]:
    """``queries is gallery`` means that each query is left out of its own results."""
    (query_labels, gallery_labels), own = labels, queries is gallery
    relevant = np.bincount(gallery_labels, minlength=query_labels.max() + 1)[query_labels] - own
    scored = np.flatnonzero(relevant > 0)
    if not len(scored):
        raise ValueError("no query has a relevant item: each needs another image of its class")
    depth = int(min(max(*ks, relevant.max() if at_r else 1), len(gallery) - own))
    ranks = np.arange(1, depth + 1)
    totals = dict.fromkeys([f"recall@{k}" for k in ks] + ["map@r", "r_precision"] * at_r, 0.0)
    for rows, found in nearest(queries, gallery, depth, device):
        ids = np.array(rows)
        found, ids = found[relevant[ids] > 0], ids[relevant[ids] > 0]
        hits = gallery_labels[found] == query_labels[ids, None]
        for k in set(ks):
            totals[f"recall@{k}"] += hits[:, :k].any(1).sum()
        if at_r:
            hits &= ranks <= relevant[ids, None]
            totals["map@r"] += ((hits * hits.cumsum(1) / ranks).sum(1) / relevant[ids]).sum()
            totals["r_precision"] += (hits.sum(1) / relevant[ids]).sum()
    metrics = {name: float(total / len(scored)) for name, total in totals.items()}
    return metrics | {"queries": len(scored), "queries_without_match": len(queries) - len(scored)}


def recall_by_class(
    queries: Tensor, gallery: Tensor, labels: tuple[np.ndarray, np.ndarray], device: torch.device
) -> dict[int, float]:
    """Return Recall@1 for each class number whose queries have a relevant item.

    ``labels`` has the queries' and the gallery's. ``queries is gallery`` leaves each query out.
    """
    asked, held = labels
    found = np.concatenate([rows[:, 0] for _, rows in nearest(queries, gallery, 1, device)])
    counts, hits = np.bincount(asked), np.bincount(asked, held[found] == asked)
    relevant = np.bincount(held, minlength=len(counts))[: len(counts)] - (queries is gallery)
    return {
        int(c): float(hits[c] / counts[c]) for c in np.flatnonzero((counts > 0) & (relevant > 0))
    }


def _member_correlation(members: list[Tensor]) -> float:
    """Return how alike the members' similarities are, over pairs of evenly spaced items."""
    stride = -(-len(members[0]) // _ITEMS_FOR_CORRELATION)
    members = [F.normalize(member[::stride]) for member in members]
    rows, columns = torch.triu_indices(len(members[0]), len(members[0]), offset=1)
    return mean_correlation(torch.stack([(m @ m.T)[rows, columns] for m in members]))


def evaluate(
    embeddings: Any,
    labels: Any,
    ks: Sequence[int] = (1, 2, 4, 8),
    *,
    gallery: Any = None,
    gallery_labels: Any = None,
    sizes: Sequence[int] | None = None,
    device: str | torch.device | None = None,
) -> dict[str, float]:
    """Rank by cosine, and return ``recall@K``, ``map@r``, ``r_precision`` and more.

    Without a ``gallery``, each embedding is a query against all the others. A query with no
    relevant item is left out of the averages, and counted in ``queries_without_match``.

    Args:
        embeddings: ``(queries, width)``, a tensor or an array.
        labels: ``(queries,)``, numbers or strings.
        sizes: the members' widths. Adds ``memberN_recall@K`` and ``member_correlation``.
        device: by default that of ``embeddings``. A CUDA device searches with faiss-gpu, if it
            is installed.
    """
    check_counts("ks", ks)
    if (gallery is None) != (gallery_labels is None):
        raise ValueError("give both gallery and gallery_labels, or neither")
    device = torch.device(device or (embeddings.device if torch.is_tensor(embeddings) else "cpu"))
    queries, query_names = items, names = _vectors(embeddings, labels, "embeddings")
    if gallery is not None:
        items, names = _vectors(gallery, gallery_labels, "gallery vectors")
    if items.shape[1] != queries.shape[1]:
        raise ValueError(f"queries are {queries.shape[1]} wide, and the gallery {items.shape[1]}")
    numbers = np.unique(np.concatenate([query_names, names]), return_inverse=True)[1]
    both = numbers[: len(queries)], numbers[len(queries) :]

    metrics = _ranking_metrics(queries, items, both, ks, device, at_r=True)
    metrics["feature_correlation"] = mean_correlation(F.normalize(queries).T)
    if sizes is not None and len(check_sizes(sizes)) > 1:
        members = split_members(queries, sizes)
        galleries = members if gallery is None else split_members(items, sizes)
        for number, (member, searched) in enumerate(zip(members, galleries, strict=True), 1):
            recalls = _ranking_metrics(member, searched, both, ks, device, at_r=False)
            metrics |= {f"member{number}_recall@{k}": recalls[f"recall@{k}"] for k in ks}
        metrics["member_correlation"] = _member_correlation(members)
    return metrics
