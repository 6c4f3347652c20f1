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
from ensemble_plugins.retrieval.search.ranking import Items, match_ranks

_ITEMS_FOR_CORRELATION = 1024
_JUNK = (-1, "-1")


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.cpu() if isinstance(values, Tensor) else values)


def _checked(values: Any, labels: Any, cameras: Any, name: str) -> tuple[Tensor, Any, Any]:
    vectors, labels = torch.as_tensor(values).detach().to("cpu", torch.float32), _array(labels)
    if vectors.ndim != 2 or labels.shape != vectors.shape[:1] or not vectors.numel():
        raise ValueError(
            f"expected {name} of shape (items, width) with one label each, got "
            f"{tuple(vectors.shape)} and labels of shape {labels.shape}"
        )
    if not torch.stack(vectors.aminmax()).isfinite().all():
        raise ValueError(f"the {name} hold NaN or infinity: check that training did not diverge")
    if cameras is None:
        return vectors, labels, None
    if (cameras := _array(cameras)).shape != labels.shape:
        raise ValueError(f"expected a camera for each of {len(labels)} {name}, got {cameras.shape}")
    return vectors, labels, cameras


def _numbered(ours: np.ndarray, theirs: np.ndarray) -> tuple[Tensor, ...]:
    numbers = np.unique(np.concatenate([ours, theirs]), return_inverse=True)[1]
    return torch.from_numpy(numbers).split([len(ours), len(theirs)])


def _per_query(ranks: np.ndarray) -> np.ndarray:
    """Return the first match's rank, the AP, the AP at R and the R-precision, ``(4, queries)``."""
    matches = np.isfinite(ranks).sum(1).clip(1)
    precisions, is_early = np.arange(1, ranks.shape[1] + 1) / ranks, ranks <= matches[:, None]
    sums = (values.sum(1) for values in (precisions, precisions * is_early, is_early))
    return np.stack([ranks[:, 0], *(total / matches for total in sums)])


def search_metrics(
    queries: Items,
    gallery: Items,
    ks: Sequence[int],
    sizes: Sequence[int] | None,
    device: torch.device,
) -> tuple[dict[str, float], np.ndarray]:
    """Return what ``evaluate`` does, and the rank of each query's first match, or infinity."""
    first, *rest = np.concatenate([*map(_per_query, match_ranks(queries, gallery, device))], 1)
    if not (scored := np.isfinite(first)).any():
        raise ValueError(
            "no query has a relevant item: each needs another image of its class, and from "
            "another camera where there are cameras"
        )

    def recalls(ranks: np.ndarray, prefix: str = "") -> dict[str, float]:
        return {f"{prefix}recall@{k}": float((ranks[scored] <= k).mean()) for k in ks}

    metrics = recalls(first)
    for name, values in zip(("map", "map@r", "r_precision"), rest, strict=True):
        metrics[name] = float(values[scored].mean())
    metrics |= {"queries": int(scored.sum()), "queries_without_match": int((~scored).sum())}
    metrics["feature_correlation"] = mean_correlation(F.normalize(queries.vectors).T)
    if sizes is not None and len(check_sizes(sizes)) > 1:
        members, galleries = (split_members(side.vectors, sizes) for side in (queries, gallery))
        for number, (asked, held) in enumerate(zip(members, galleries, strict=True), 1):
            sides = queries._replace(vectors=asked), gallery._replace(vectors=held)
            ranks = np.concatenate([*match_ranks(*sides, device, first_only=True)])
            metrics |= recalls(ranks[:, 0], f"member{number}_")
        metrics["member_correlation"] = _member_correlation(members)
    return metrics, first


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
    cameras: Any = None,
    gallery_cameras: Any = None,
    sizes: Sequence[int] | None = None,
    device: str | torch.device | None = None,
) -> dict[str, float]:
    """Rank by cosine, and return ``recall@K``, ``map``, ``map@r``, ``r_precision`` and more.

    Without a ``gallery``, each embedding is a query against all the others. A query with no
    relevant item is left out of the averages, and counted in ``queries_without_match``. ``map``
    is the mean average precision over the whole ranking.

    Args:
        embeddings: ``(queries, width)``, a tensor or an array.
        labels: ``(queries,)``, numbers or strings.
        cameras: ``(queries,)``, numbers or strings. They turn on re-identification's rule: a
            match from the query's own camera is left out of its ranking, as is junk, whose label
            is -1. Distractors need only a label that no query has. A ``gallery`` then needs
            ``gallery_cameras``.
        sizes: the members' widths. Adds ``memberN_recall@K`` and ``member_correlation``.
        device: where the search runs, by default that of ``embeddings``.
        ks: the values of K.
        gallery: the vectors to search, which need ``gallery_labels``.
    """
    check_counts("ks", ks)
    if (gallery is None) != (gallery_labels is None):
        raise ValueError("give both gallery and gallery_labels, or neither")
    if (gallery_cameras is not None) != (cameras is not None and gallery is not None):
        raise ValueError("give gallery_cameras with both cameras and a gallery, and only then")
    device = torch.device(device or (embeddings.device if torch.is_tensor(embeddings) else "cpu"))
    asked, names, seen_by = _checked(embeddings, labels, cameras, "embeddings")
    held, held_names, held_by = asked, names, seen_by
    if gallery is not None:
        held, held_names, held_by = _checked(
            gallery, gallery_labels, gallery_cameras, "gallery vectors"
        )
    if held.shape[1] != asked.shape[1]:
        raise ValueError(f"queries are {asked.shape[1]} wide, and the gallery {held.shape[1]}")
    if cameras is None:
        seen_by = np.arange(len(asked))
        held_by = seen_by if gallery is None else np.full(len(held), -1)
    elif not all(kept := [name not in _JUNK for name in held_names.tolist()]):
        if not any(kept):
            raise ValueError("every image that can be found has the label -1, which marks junk")
        held, held_names, held_by = held[torch.tensor(kept)], held_names[kept], held_by[kept]
    numbers = _numbered(names, held_names), _numbered(seen_by, held_by)
    queries, searched = map(Items, (asked, held), *numbers)
    return search_metrics(queries, searched, ks, sizes, device)[0]
