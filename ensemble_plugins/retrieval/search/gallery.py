"""A gallery that a service opens once.

faiss and the command line's packages are imported on use, since the losses work without them.
"""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from ensemble_plugins.core.checks import check_count
from ensemble_plugins.io.images import expand_images
from ensemble_plugins.retrieval.search.store import INDEX, MANIFEST, MODEL, Manifest, updating

if TYPE_CHECKING:
    from ensemble_plugins.retrieval.runner.encoder import Encoder
    from ensemble_plugins.retrieval.search.index import Searcher
    from ensemble_plugins.retrieval.search.update import Update

Source = str | os.PathLike[str]


@dataclass
class _Snapshot:
    """One generation in memory. A search uses one from start to end."""

    stamp: object
    manifest: Manifest
    names: list[str]
    vectors: np.ndarray
    searcher: "Searcher"
    encoder: "Encoder | None" = None

    def neighbours(self, queries: np.ndarray, k: int) -> list[list[dict[str, Any]]]:
        root, labels, results = self.manifest.root, self.manifest.labels, []
        for query, rows in zip(queries, self.searcher.search(queries, k), strict=True):
            rows = rows[rows >= 0]  # faiss pads with -1
            scores = (self.vectors[rows] @ query).tolist()  # a compressed index estimates them
            names = [self.names[row] for row in rows.tolist()]
            hits = [
                {"path": os.path.join(root, name), "score": score, "label": labels.get(name)}
                for name, score in zip(names, scores, strict=True)
            ]
            results.append(sorted(hits, key=lambda hit: -hit["score"]))
        return results


def _unit_vectors(values: Any, width: int) -> np.ndarray:
    try:
        if isinstance(values, list) and torch.is_tensor(values[0]):
            values = torch.stack(values)
        if torch.is_tensor(values):
            values = values.detach().to("cpu", torch.float32)
        vectors = np.atleast_2d(np.ascontiguousarray(values, np.float32))
    except (RuntimeError, TypeError, ValueError):
        raise ValueError("search with paths and PIL images, or with vectors of one width") from None
    if vectors.shape[1:] != (width,):
        raise ValueError(
            f"expected vectors of shape (queries, {width}), got {vectors.shape}. "
            "Give a picture as a path or a PIL image"
        )
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    if not (usable := np.isfinite(lengths) & (lengths > 0)).all():
        raise ValueError(f"the query vector in row {usable.argmin()} is zero, NaN or infinite")
    return vectors / lengths


def _paths(sources: Source | Iterable[Source]) -> list[Path]:
    return [Path(sources)] if isinstance(sources, str | os.PathLike) else list(map(Path, sources))


class Gallery:
    """The folder that ``ensemble-plugins index`` wrote, to search and to change.

    Threads may share a gallery, and processes its folder. Each search sees the latest complete
    update, whoever made it. The model is loaded with the first image, so vectors need none.

    Args:
        index_dir: the folder.
        device: by default a GPU when there is one.
        params: faiss's search settings, such as ``"nprobe=32"``.
    """

    def __init__(
        self, index_dir: Source, *, device: str | torch.device | None = None, params: str = ""
    ) -> None:
        self.index_dir, self.params = Path(index_dir).absolute(), params
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._loading = threading.Lock()
        self._snapshot: _Snapshot | None = None
        self._current()

    def __len__(self) -> int:
        return len(self._current().names)

    @property
    def labels(self) -> dict[str, str | None]:
        """Each image's path, and its label if it has one."""
        manifest = self._current().manifest
        return {os.path.join(manifest.root, n): manifest.labels.get(n) for n in manifest.images}

    def search(self, queries: Any, k: int = 5, *, progress: bool = False) -> list[dict[str, Any]]:
        """Return each query's ``path`` and at most ``k`` ``neighbours``, the nearest first.

        A neighbour has a ``path``, a ``label``, and its cosine as ``score``.

        Args:
            queries: image files, folders and PIL images. Or vectors, as an array or a tensor of
                shape ``(queries, width)``, or as lists. Only files have a ``path``.
            progress: whether to show it on standard error while images are embedded.
        """
        check_count("k", k)
        if isinstance(queries, str | os.PathLike | Image.Image):
            queries = [queries]
        items: Any = queries if isinstance(queries, np.ndarray | torch.Tensor) else list(queries)
        if not len(items):
            return []
        paths: list[str | None]
        if all(isinstance(item, str | os.PathLike | Image.Image) for item in items):
            images: list[Path | Image.Image] = []
            for item in items:
                given = isinstance(item, Image.Image)
                images += [item] if given else expand_images([Path(item)])
            snapshot = self._current(with_model=True)
            assert snapshot.encoder
            vectors = snapshot.encoder.embed(images, progress=progress)
            paths = [str(image) if isinstance(image, Path) else None for image in images]
        else:
            snapshot = self._current()
            vectors = _unit_vectors(items, snapshot.vectors.shape[1])
            paths = [None] * len(vectors)
        found = zip(paths, snapshot.neighbours(vectors, k), strict=True)
        return [{"path": path, "neighbours": hits} for path, hits in found]

    def add(
        self, images: Source | Iterable[Source], labels: Sequence[str | None] | None = None
    ) -> dict[str, Any]:
        """Add image files, folders or lists, on disk too, and return what ``index`` prints.

        An image that is in the gallery already is replaced. ``labels`` has one for each item of
        ``images``. Without it, the folders or the list give them, as they do for ``index``.
        """
        sources = _paths(images)
        if labels is not None and (
            isinstance(labels, str)
            or len(labels) != len(sources)
            or not all(isinstance(label, str | None) for label in labels)
        ):
            raise ValueError(f"labels must be a list of {len(sources)} strings, got {labels!r:.80}")
        return self._change(lambda update: update.add(sources, labels))

    def remove(self, images: Source | Iterable[Source]) -> dict[str, Any]:
        """Drop images, or all those below a folder, from the gallery. Their files stay."""
        return self._change(lambda update: update.remove(_paths(images)))

    def _change(self, edit: Callable[["Update"], None]) -> dict[str, Any]:
        from ensemble_plugins.retrieval.search.update import Update

        def embed(paths: Sequence[Path]) -> np.ndarray:
            encoder = self._current(with_model=True).encoder
            assert encoder
            return encoder.embed(paths)

        with updating(self.index_dir):
            old = self._current().manifest
            edit(update := Update(self.index_dir, old, old))
            return update.commit(old.file(self.index_dir, MODEL), old.files[MODEL], embed)

    def _stamp(self) -> object:
        try:
            status = os.stat(os.path.join(self.index_dir, MANIFEST))
        except OSError:  # which reading it will explain
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def _current(self, *, with_model: bool = False) -> _Snapshot:
        with self._loading:
            while True:
                stamp = self._stamp()
                try:
                    if self._snapshot is None or self._snapshot.stamp != stamp:
                        self._snapshot = self._open(stamp)
                    if with_model and self._snapshot.encoder is None:
                        self._snapshot.encoder = self._load_model(self._snapshot.manifest)
                    return self._snapshot
                except (OSError, ValueError):
                    if self._stamp() == stamp:  # or else an update has just removed these files
                        raise

    def _open(self, stamp: object) -> _Snapshot:
        from ensemble_plugins.retrieval.search.index import Searcher

        manifest, last = Manifest.read(self.index_dir), self._snapshot
        stored = manifest.file(self.index_dir, INDEX)
        searcher = Searcher(stored, manifest.factory, self.params, self.device)
        vectors = manifest.vectors(self.index_dir)
        snapshot = _Snapshot(stamp, manifest, list(manifest.images), vectors, searcher)
        if last and last.manifest.embedding == manifest.embedding:
            snapshot.encoder = last.encoder
        return snapshot

    def _load_model(self, manifest: Manifest) -> "Encoder":
        from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
        from ensemble_plugins.retrieval.runner.checkpoints import with_stock_normalisation
        from ensemble_plugins.retrieval.runner.embedding import Embedding
        from ensemble_plugins.retrieval.runner.encoder import Encoder

        checkpoint = Checkpoint.read(manifest.file(self.index_dir, MODEL))
        if manifest.stock_normalisation and (stock := with_stock_normalisation(checkpoint)):
            checkpoint = stock  # a query must be embedded as the gallery was
            warnings.warn(
                f"{self.index_dir} was made without the mean and std that its model trained with, "
                "which costs accuracy: run `index` on it again",
                stacklevel=1,
            )
        return Encoder(Embedding.of(checkpoint), str(self.device))
