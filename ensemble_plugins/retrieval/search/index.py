"""A gallery's faiss index, whose ids are the numbers of the rows."""

import threading
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import torch

from ensemble_plugins.retrieval.search.neighbours import GPU_MAX_DEPTH, gpu_number, has_faiss_gpu

# A GPU's block has 48 KiB of shared memory. Past 512 neighbours, their queues fill it, and a
# scalar quantiser that asks for more aborts the process. A product quantiser's tables must fit too.
_SHARED_BYTES, _SCALAR_QUANTISER_DEPTH = 48 << 10, 512
_QUERIES_AT_ONCE = 4096  # faiss-gpu can abort from 65,536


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


def build_index(vectors: np.ndarray, factory: str) -> np.ndarray:
    """Train an index on the vectors, fill it, and return it serialised."""
    try:
        index = faiss.index_factory(vectors.shape[1], factory, faiss.METRIC_INNER_PRODUCT)
        index.train(vectors)
        _add(index, vectors)
    except RuntimeError as error:
        raise ValueError(
            f"faiss cannot build {factory!r} from {len(vectors):,} vectors "
            f"({_reason(error)}): correct --factory, or use Flat"
        ) from None
    return faiss.serialize_index(index)


def refill_index(path: Path, vectors: np.ndarray, staying: int) -> np.ndarray | None:
    """Return the stored index with ``vectors`` as its content, and its training unchanged.

    The first ``staying`` vectors are in it already. ``None`` means that it cannot be changed.
    """
    index = read_index(path)
    with suppress(RuntimeError):  # a graph such as NSG takes its vectors only once
        if staying < index.ntotal:  # removing ids would leave gaps between the rows' numbers
            index.reset()
        _add(index, vectors[index.ntotal :])
        return faiss.serialize_index(index)
    return None


class Searcher:
    """Searches on a CUDA device where faiss-gpu safely can, and says so where it cannot."""

    def __init__(self, path: Path, factory: str, params: str, device: torch.device) -> None:
        self.index, self.factory = read_index(path), factory
        try:
            faiss.ParameterSpace().set_index_parameters(self.index, params)
        except RuntimeError:
            raise ValueError(
                f"--params {params!r} does not apply to a {factory} index: "
                "use nprobe=N for IVF, or efSearch=N for HNSW"
            ) from None
        self.on_gpu: Any = None
        self.gpu_depth = GPU_MAX_DEPTH + 1
        self._using_gpu = threading.Lock()  # a GPU index serves one thread at a time
        if self.index.ntotal and has_faiss_gpu(device):
            self._copy_to_gpu(gpu_number(device))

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
        """Return at most ``k`` row numbers for each query, padded with -1."""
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
