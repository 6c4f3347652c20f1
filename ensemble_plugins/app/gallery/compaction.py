"""Bringing a gallery's stored index up to date with its rows.

Between two compactions, readers search the newer rows exactly and pass over the dropped ones. The
index is written again only after a fixed share of the gallery has changed, so that on average an
update costs what it changes.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import faiss
import numpy as np

from ensemble_plugins.app.gallery.index import (
    build_index,
    measure_recall,
    read_index,
    refill_index,
)
from ensemble_plugins.app.gallery.journal import write_files
from ensemble_plugins.app.gallery.store import Settings, Store, checked_files

_INDEX, _ROWS = "index.faiss", "rows.npy"
_LEAST_CHANGES, _CHANGED_SHARE = 1024, 1 / 32


def load_index(store: Store, settings: Settings) -> tuple[Any, np.ndarray]:
    """Return the index as it was last written, and the row that each of its ids stands for."""
    if settings.index:
        files = checked_files(store.folder, settings.index)
        index = read_index(files[_INDEX])
        # A migrated index holds the first rows.
        return index, np.load(files[_ROWS]) if _ROWS in files else np.arange(index.ntotal) + 1
    index, runs = faiss.IndexFlatIP(settings.width), [np.empty(0, np.int64)]
    for rows, vectors in store.vectors(settings.width):
        index.add(vectors)
        runs.append(rows)
    return index, np.concatenate(runs)


def _refilled(store: Store, settings: Settings, rows: np.ndarray, vectors: np.ndarray) -> Any:
    """Keep the index's training until over half of the gallery came after it."""
    if (
        settings.index
        and not settings.must_train
        and 2 * settings.added_since_training <= len(rows)
    ):
        with suppress(ValueError):  # a damaged index is built again
            index, held = load_index(store, settings)
            return refill_index(index, vectors, only_grown=np.array_equal(held, rows[: len(held)]))
    return None


def _write_index(store: Store, settings: Settings, *, may_fail: bool) -> None:
    rows, vectors = (
        np.empty(settings.images, np.int64),
        np.empty((settings.images, settings.width), "f4"),
    )
    start = 0
    for numbers, block in store.vectors(settings.width):
        rows[start : start + len(block)], vectors[start : start + len(block)] = numbers, block
        start += len(block)
    index = _refilled(store, settings, rows, vectors)
    settings.index, settings.recall = {}, {}
    if index is None:
        try:
            index, settings.added_since_training = build_index(vectors, settings.factory), 0
        except ValueError:
            if may_fail:
                raise
            return  # too few images are left to train it, and so few are searched exactly

    def write(folder: Path) -> None:
        (folder / _INDEX).write_bytes(faiss.serialize_index(index).data)
        np.save(folder / _ROWS, rows)

    settings.index = write_files(store.folder, write)
    settings.recall = measure_recall(index, vectors, settings.factory)


def compact(store: Store, settings: Settings, *, new_factory: bool = False) -> None:
    """Update the index and ``settings`` if it is time to. A new factory must be possible."""
    settings.must_train |= new_factory
    most = max(_LEAST_CHANGES, _CHANGED_SHARE * settings.images)
    if not settings.must_train and settings.changes <= most:
        return
    if settings.factory == "Flat":
        settings.index, settings.recall = {}, {}
    else:
        _write_index(store, settings, may_fail=new_factory)
    settings.revision, settings.changes, settings.must_train = settings.revision + 1, 0, False
