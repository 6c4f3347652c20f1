"""Exact nearest neighbours by cosine, in memory that is the vectors plus a constant.

faiss is imported where it is used, since the losses work without it.
"""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_NEIGHBOURS_AT_ONCE = 1 << 22
_TILE = 2048
GPU_MAX_DEPTH = 2047  # faiss-gpu returns at most 2,048, and one may be the query


def has_faiss_gpu(device: torch.device) -> bool:
    import faiss

    return device.type == "cuda" and faiss.get_num_gpus() > 0


def gpu_number(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def _on_cpu(queries: Tensor, gallery: Tensor, rows: range, depth: int, tile: int) -> np.ndarray:
    """Feed faiss's heaps tile by tile. Within one set, a product serves both of its sides."""
    import faiss

    own, starts = queries is gallery, rows[::tile]
    heap = faiss.ResultHeap(len(rows), depth, keep_max=True)

    def offer(scores: Tensor, first_query: int, first_item: int) -> None:
        values = scores.contiguous().numpy()
        place = first_item, first_query - rows.start, len(values)
        heap.heaps.addn(values.shape[1], faiss.swig_ptr(values), *place)

    for item in range(0, len(gallery), tile):
        items = F.normalize(gallery[item : item + tile])
        mirrored = own and item in rows
        for query in starts:
            if mirrored and query > item:
                break
            asked = queries[query : query + tile]
            # A query's own length does not change its ranking.
            scores = (F.normalize(asked) if own else asked) @ items.T
            if own and query == item:
                scores.fill_diagonal_(-torch.inf)
            elif mirrored:
                offer(scores.T, item, query)
            offer(scores, query, item)
    heap.finalize()
    return heap.I


def _on_gpu(queries: Tensor, gallery: Tensor, rows: range, depth: int, gpu: int) -> np.ndarray:
    import faiss

    own, asked = queries is gallery, queries[rows.start : rows.stop].contiguous().numpy()
    found = faiss.knn_gpu(
        faiss.StandardGpuResources(),
        asked,
        F.normalize(gallery).contiguous().numpy(),
        depth + own,
        metric=faiss.METRIC_INNER_PRODUCT,
        device=gpu,
    )[1]
    if not own:
        return found
    # By id: among equal vectors a query need not find itself first, or at all.
    others = found != np.array(rows)[:, None]
    others[others.all(1), -1] = False
    return found[others].reshape(-1, depth)


def nearest(
    queries: Tensor, gallery: Tensor, depth: int, device: torch.device
) -> Iterator[tuple[range, np.ndarray]]:
    """Yield runs of query numbers, each with its ``(queries, depth)`` neighbours, best first.

    Both tensors are float32 on the CPU, of any length. ``queries is gallery`` leaves each query
    out of its own results. The gallery must hold ``depth`` other items.
    """
    on_gpu = has_faiss_gpu(device)
    if on_gpu and depth > GPU_MAX_DEPTH:
        on_gpu = False
        warnings.warn(
            f"Searching on the CPU: {depth:,} neighbours are needed, and faiss-gpu finds at most "
            f"{GPU_MAX_DEPTH:,}",
            stacklevel=1,
        )
    at_once = max(1, _NEIGHBOURS_AT_ONCE // depth)
    tile = min(_TILE, at_once)
    at_once -= at_once % tile
    for start in range(0, len(queries), at_once):
        rows = range(start, min(start + at_once, len(queries)))
        if on_gpu:
            yield rows, _on_gpu(queries, gallery, rows, depth, gpu_number(device))
        else:
            with torch.autocast("cpu", enabled=False):
                found = _on_cpu(queries, gallery, rows, depth, tile)
            yield rows, found
