"""Building a faiss index whose ids count its vectors, and searching it on any device."""

import threading
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch

_GPU_DEPTH = 2048  # the most neighbours that faiss-gpu returns
# A GPU's block has 48 KiB of shared memory. Past 512 neighbours, their queues fill it, and a
# scalar quantiser that asks for more aborts the process. A product quantiser's tables must fit too.
_SHARED_BYTES, _SCALAR_QUANTISER_DEPTH = 48 << 10, 512
_QUERIES_AT_ONCE = 4096  # faiss-gpu can abort from 65,536
_RECALL_DEPTH, _RECALL_QUERIES = 5, 500
_EFFORTS = {"IVF": ("nprobe=4", "nprobe=16", "nprobe=64"), "HNSW": ("efSearch=64", "efSearch=256")}


def _reason(error: RuntimeError) -> str:
    return str(error).rpartition(": ")[2].strip()


def _add(index: Any, vectors: np.ndarray) -> None:
    if not len(vectors):
        return
    if isinstance(index, faiss.IndexIDMap | faiss.IndexIDMap2):
        index.add_with_ids(vectors, index.ntotal + np.arange(len(vectors)))
    else:
        index.add(vectors)


def read_index(path: Path) -> Any:
    return faiss.deserialize_index(np.fromfile(path, np.uint8))


def build_index(vectors: np.ndarray, factory: str) -> Any:
    """Return an index that is trained on these unit vectors, and holds them.

    It ranks by distance. That is the cosine's order too, and unlike the inner product it survives
    the centring of a PCA and the rounding of a product quantiser.
    """
    try:
        index = faiss.index_factory(vectors.shape[1], factory, faiss.METRIC_L2)
        index.train(vectors)
        _add(index, vectors)
    except RuntimeError as error:
        raise ValueError(
            f"faiss cannot build {factory!r} from {len(vectors):,} vectors "
            f"({_reason(error)}): correct --factory, or use Flat"
        ) from None
    return index


def refill_index(index: Any, vectors: np.ndarray, *, only_grown: bool) -> Any:
    """Return the index with ``vectors`` as its content and its training unchanged, if it can be.

    ``only_grown`` says that its present content is the first of them.
    """
    with suppress(RuntimeError):  # a graph such as NSG takes its vectors only once
        if not only_grown:  # removing ids would leave gaps between them
            index.reset()
        _add(index, vectors[index.ntotal :])
        return index
    return None


def measure_recall(index: Any, vectors: np.ndarray, factory: str) -> dict[str, Any]:
    """Return the share of the true nearest neighbours that the index finds, also with more effort.

    The queries are evenly spaced vectors of its own, each left out of its results. The index is
    left with the last settings that were tried.
    """
    if (k := min(_RECALL_DEPTH, len(vectors) - 1)) < 1:
        return {}
    own = np.arange(len(vectors))[:: -(-len(vectors) // _RECALL_QUERIES)]
    queries = vectors[own]
    least = faiss.knn(queries, vectors, k + 1, faiss.METRIC_INNER_PRODUCT)[0][:, -1:] - 1e-6

    def recall(params: str) -> float:
        faiss.ParameterSpace().set_index_parameters(index, params)
        found = index.search(queries, k + 1)[1]
        others = found != own[:, None]
        others[others.all(1), -1] = False
        is_near = np.einsum("qd,qkd->qk", queries, vectors[found]) >= least  # ties count too
        return round(float((is_near & others & (found >= 0)).sum() / (k * len(own))), 3)

    measured: dict[str, Any] = {"recall": recall("")}
    for params in next((tried for kind, tried in _EFFORTS.items() if kind in factory), ()):
        with suppress(RuntimeError):
            measured.setdefault("recall_with", {})[params] = recall(params)
    return measured


class Searcher:
    """Searches on a CUDA device where faiss-gpu safely can, and says so where it cannot."""

    def __init__(self, index: Any, factory: str, params: str, device: torch.device) -> None:
        self.index, self.factory = index, factory
        try:
            faiss.ParameterSpace().set_index_parameters(index, params)
        except RuntimeError:
            raise ValueError(
                f"--params {params!r} does not apply to a {factory} index: "
                "use nprobe=N for IVF, or efSearch=N for HNSW"
            ) from None
        self.on_gpu: Any = None
        self.gpu_depth = _GPU_DEPTH
        self._using_gpu = threading.Lock()  # a GPU index serves one thread at a time
        if self.index.ntotal and device.type == "cuda" and faiss.get_num_gpus():
            self._copy_to_gpu(torch.cuda.current_device() if device.index is None else device.index)

    def _warn(self, reason: str) -> None:
        warnings.warn(f"The {self.factory} index is searched on the CPU: {reason}", stacklevel=1)

    def _copy_to_gpu(self, gpu: int) -> None:
        lists = faiss.try_extract_index_ivf(self.index)
        lists = lists and faiss.downcast_index(lists)
        if lists and lists.nprobe > self.gpu_depth:
            return self._warn(f"faiss-gpu probes at most {self.gpu_depth:,} lists")
        if isinstance(lists, faiss.IndexIVFScalarQuantizer):
            self.gpu_depth = _SCALAR_QUANTISER_DEPTH
        options = faiss.GpuMultipleClonerOptions()
        if isinstance(lists, faiss.IndexIVFPQ):  # the scores are computed again, exactly
            options.useFloat16 = 4 * lists.pq.M * lists.pq.ksub > _SHARED_BYTES
        try:
            self.on_gpu = faiss.index_cpu_to_gpus_list(self.index, co=options, gpus=[gpu])
        except RuntimeError as error:  # HNSW and others have no GPU form
            self._warn(_reason(error))
        return None

    def search(self, queries: np.ndarray, k: int) -> np.ndarray:
        """Return at most ``k`` ids for each query, padded with -1."""
        k = min(k, self.index.ntotal)
        if not k:
            return np.empty((len(queries), 0), np.int64)
        if self.on_gpu is not None and k <= self.gpu_depth:
            parts = np.split(queries, range(_QUERIES_AT_ONCE, len(queries), _QUERIES_AT_ONCE))
            with self._using_gpu:
                return np.concatenate([self.on_gpu.search(part, k)[1] for part in parts])
        if self.on_gpu is not None:
            self._warn(f"faiss-gpu finds at most {self.gpu_depth:,} neighbours in it")
        return self.index.search(queries, k)[1]
