"""Searching a gallery with vectors, while other threads and processes change it."""

import math
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ensemble_plugins.app.gallery.compaction import load_index
from ensemble_plugins.app.gallery.folder import open_store, stamp
from ensemble_plugins.app.gallery.index import Searcher
from ensemble_plugins.app.gallery.store import Settings, Store

Hit = dict[str, Any]
_QUERIES_AT_ONCE = 256


class StaleSnapshotError(Exception):
    """The gallery took another model or database during a search, which must start again."""


@dataclass
class Snapshot:
    """The index of one revision, and the rows that came after it."""

    settings: Settings
    stamp: object
    searcher: Searcher
    rows: np.ndarray
    newer_rows: np.ndarray
    newer_vectors: np.ndarray

    def catch_up(self, store: Store) -> None:
        last = max(self.rows[-1:].tolist() + self.newer_rows[-1:].tolist(), default=0)
        if runs := list(store.vectors(self.settings.width, after=last)):
            rows, vectors = zip(*runs, strict=True)
            self.newer_rows = np.concatenate([self.newer_rows, *rows])
            self.newer_vectors = np.concatenate([self.newer_vectors, *vectors])

    def nearest_newer(self, queries: np.ndarray, depth: int) -> np.ndarray:
        if depth >= len(self.newer_rows):
            return self.newer_rows[None].repeat(len(queries), 0)
        scores = queries @ self.newer_vectors.T
        return self.newer_rows[np.argpartition(-scores, depth)[:, :depth]]


@dataclass(frozen=True)
class Wanted:
    k: int
    threshold: float = -math.inf
    per_label: int | None = None

    def best_of(self, hits: list[Hit]) -> list[Hit]:
        chosen: list[Hit] = []
        seen: Counter[str] = Counter()
        for hit in sorted(hits, key=lambda hit: -hit["score"]):
            if hit["score"] < self.threshold or len(chosen) == self.k:
                break
            seen[hit["label"]] += 1
            if hit["label"] is None or seen[hit["label"]] <= (self.per_label or self.k):
                chosen.append(hit)
        return chosen


def _hits(store: Store, rows: np.ndarray, query: np.ndarray) -> list[Hit]:
    """Return the rows that are still there, with exact scores. A compressed index estimates."""
    items = [*filter(None, map(store.at, rows.tolist()))]
    vectors = np.frombuffer(b"".join(item.vector for item in items), "<f4")
    scores = (vectors.reshape(-1, len(query)) @ query).tolist()
    return [
        {"id": item.id, "path": item.path, "score": score, "label": item.label}
        for item, score in zip(items, scores, strict=True)
    ]


def _answer(
    store: Store, query: np.ndarray, sources: list[tuple[np.ndarray, bool]], wanted: Wanted
) -> list[Hit] | None:
    """Return a query's hits, or None if rows beyond these candidates could change them.

    Each source is its best rows, and whether it has more.
    """
    hits, unseen = [], -math.inf
    for rows, has_more in sources:
        hits += (found := _hits(store, rows, query) if len(rows) else [])
        if has_more:
            unseen = max(unseen, min((hit["score"] for hit in found), default=math.inf))
    best = wanted.best_of(hits)
    is_full = len(best) == wanted.k and best[-1]["score"] >= unseen
    return best if is_full or unseen == -math.inf or unseen < wanted.threshold else None


class Reader:
    def __init__(self, folder: Path, params: str, device: torch.device) -> None:
        self.folder, self.params, self.device = folder, params, device
        self._lock = threading.Lock()
        self._store: Store | None = None
        self._stamp: object = None
        self._snapshot: Snapshot | None = None

    @contextmanager
    def reading(self) -> Iterator[Store]:
        """Yield the latest state. Writers cannot commit meanwhile, so its files stay too."""
        with self._lock:
            while (now := stamp(self.folder)) != self._stamp or self._store is None:
                try:
                    self._store, self._stamp = open_store(self.folder), now
                except (OSError, ValueError):
                    if stamp(self.folder) == now:  # or else a migration has just ended
                        raise
            with self._store.transaction():
                yield self._store

    def snapshot(self) -> Snapshot:
        with self.reading() as store:
            settings, last = store.settings, self._snapshot
            if last and (last.stamp, last.settings.revision) == (self._stamp, settings.revision):
                last.settings = settings
                return last
            index, rows = load_index(store, settings)
            is_exact = settings.factory != "Flat" and not settings.index
            params = "" if is_exact else self.params
            searcher = Searcher(index, settings.factory, params, self.device)
            newer = rows[:0], np.empty((0, settings.width), np.float32)
            self._snapshot = Snapshot(settings, self._stamp, searcher, rows, *newer)
            return self._snapshot

    def _search(
        self, snapshot: Snapshot, queries: np.ndarray, depth: int, wanted: Wanted
    ) -> list[list[Hit] | None]:
        indexed = snapshot.searcher.search(queries, depth)
        with self.reading() as store:
            now = self._stamp, store.settings.embedding
            if now != (snapshot.stamp, snapshot.settings.embedding):
                raise StaleSnapshotError
            snapshot.catch_up(store)
            newer, answers = snapshot.nearest_newer(queries, depth), []
            for query, ids, rows in zip(queries, indexed, newer, strict=True):
                ids = ids[ids >= 0]  # faiss pads with -1
                sources = [
                    (snapshot.rows[ids], len(ids) == depth < len(snapshot.rows)),
                    (rows, depth < len(snapshot.newer_rows)),
                ]
                answers.append(_answer(store, query, sources, wanted))
        return answers

    def neighbours(
        self, snapshot: Snapshot, queries: np.ndarray, wanted: Wanted
    ) -> list[list[Hit]]:
        """Search ever deeper for the queries whose nearest rows were dropped or share a label."""
        results: dict[int, list[Hit]] = {}
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            depth, waiting = wanted.k, [*range(len(queries))[start : start + _QUERIES_AT_ONCE]]
            while waiting:
                answers = self._search(snapshot, queries[waiting], depth, wanted)
                pairs = zip(waiting, answers, strict=True)
                results |= {number: hits for number, hits in pairs if hits is not None}
                depth, waiting = 4 * depth, [number for number in waiting if number not in results]
        return [results[number] for number in range(len(queries))]
