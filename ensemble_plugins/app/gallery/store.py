"""A gallery's SQLite database: a row for each image, its settings, and what ``restore`` needs.

A row never changes, and its number is never used again. A reader can therefore keep an index of
the rows that it has seen, and only ask which of those are still there.
"""

import json
import re
import sqlite3
import weakref
import zlib
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ensemble_plugins.io.databases import address, is_damage
from ensemble_plugins.io.digests import file_digest

Files = dict[str, str]
"""The paths of files below the gallery's folder, each with its SHA-256."""
SUBFOLDER = re.compile("[0-9a-f]{32}")
FILE = re.compile(SUBFOLDER.pattern + r"/\w+\.\w+")
_COLUMNS = "id, path, label, labelled_by, digest, vector, checksum"
_TEXT = "CAST(? AS TEXT)"  # bound as bytes, since a file's name need not be UTF-8
_SCHEMA = """
PRAGMA page_size = 8192;
CREATE TABLE settings (json TEXT);
INSERT INTO settings VALUES (NULL);
CREATE TABLE images (
    row INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, path TEXT, label TEXT,
    labelled_by INTEGER, digest TEXT, vector BLOB, checksum INTEGER
);
CREATE INDEX images_by_digest ON images (digest);
CREATE TABLE steps (step INTEGER PRIMARY KEY, settings TEXT, added TEXT);
CREATE TABLE kept (
    step INTEGER, id TEXT, path TEXT, label TEXT,
    labelled_by INTEGER, digest TEXT, vector BLOB, checksum INTEGER
);
CREATE INDEX kept_by_step ON kept (step);
"""
MOST_STEPS = 5
"""How far back ``restore`` reaches. Each step may keep a model and a vector of every image."""
_PATIENCE_SECONDS = 3600
_ROWS_AT_ONCE = 4096


class LabelSource(IntEnum):
    """Who gave a label. A later one outranks an earlier one."""

    FOLDER = 0
    LIST = 1
    HAND = 2


class Item(NamedTuple):
    id: str
    path: str | None
    label: str | None
    labelled_by: int
    digest: str
    """The SHA-256 of the file's bytes, or else of the pixels or the vector."""
    vector: bytes = b""
    """Little-endian float32. It is empty until the image is embedded."""


@dataclass
class Settings:
    model: Files
    width: int
    threshold: float | None = None
    stock_normalisation: bool = False
    """Whether the vectors ignore a normalisation that the config set, as those of version 1 do."""
    root: str | None = None
    """The catalogue's folder."""
    classes: str | None = None
    """Which folders below ``root`` are classes. ``None`` if a list gave the labels."""
    factory: str = "Flat"
    images: int = 0
    index: Files = field(default_factory=dict)
    """The approximate index. Without one, the rows are searched exactly."""
    recall: dict[str, Any] = field(default_factory=dict)
    revision: int = 0
    """Counts how often the index was brought up to date."""
    changes: int = 0
    """How many rows were added or dropped since then."""
    added_since_training: int = 0
    must_train: bool = False

    def __post_init__(self) -> None:
        if not self.model or not all(map(FILE.fullmatch, [*self.model, *self.index])):
            raise ValueError("a file lies outside the gallery")

    @property
    def embedding(self) -> tuple[Files, bool]:
        """What made the vectors. They can be compared only where this is equal."""
        return self.model, self.stock_normalisation


class Step(NamedTuple):
    """An update that ``restore`` can undo."""

    settings: Settings
    """Those from before it."""
    dropped: Iterable[Item]
    added: Sequence[str] | None
    """The ids that it brought, or None if it replaced the whole gallery."""


def checked_files(folder: Path, files: Files) -> dict[str, Path]:
    """Return the files by their own names, once their checksums hold."""
    paths = {folder / name: digest for name, digest in files.items()}
    for path, digest in paths.items():
        if not path.is_file() or file_digest(path) != digest:
            raise ValueError(f"{path} is missing or damaged: run `index` into a new folder")
    return {path.name: path for path in paths}


def _bound(text: str | None) -> bytes | None:
    return None if text is None else text.encode("utf-8", "surrogateescape")


def _values(item: Item) -> tuple[Any, ...]:
    texts = map(_bound, (item.id, item.path, item.label))
    return *texts, int(item.labelled_by), item.digest, item.vector, zlib.crc32(item.vector)


class Store:
    """One connection. Use it inside ``transaction``, which also explains SQLite's errors."""

    def __init__(self, folder: Path, database: Path | None, *, new: bool = False) -> None:
        """Without a ``database``, SQLite makes a temporary one."""
        self.folder = folder
        uri = address(database.absolute(), "rw") if database else ""
        with self._explained():
            self._db = sqlite3.connect(
                uri, _PATIENCE_SECONDS, isolation_level=None, check_same_thread=False, uri=True
            )
            self.close = weakref.finalize(self, self._db.close)
            self._db.text_factory = lambda data: data.decode("utf-8", "surrogateescape")
            # A large update then keeps readers waiting only while it commits.
            self._db.executescript("PRAGMA cache_spill = OFF;" * bool(database) + _SCHEMA * new)

    def _damaged(self, reason: object) -> ValueError:
        return ValueError(f"{self.folder} is damaged ({reason}): run `index` into a new folder")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if is_damage(error):
                raise self._damaged(error) from None
            raise OSError(
                f"cannot write {self.folder}, or read it ({error}): "
                "check its permissions and the free space"
            ) from error

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """See one state of the gallery, and make all of the block's changes or none."""
        with self._explained():
            self._db.execute("BEGIN")
            try:
                yield
                self._db.commit()
            finally:
                self._db.rollback()

    def _parsed(self, text: str) -> Settings:
        try:
            return Settings(**json.loads(text))
        except (TypeError, ValueError) as error:
            raise self._damaged(error) from None

    @property
    def settings(self) -> Settings:
        return self._parsed(self._db.execute("SELECT max(json) FROM settings").fetchone()[0])

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self._db.execute("UPDATE settings SET json = ?", [json.dumps(vars(settings))])

    def _checked(self, vector: bytes, checksum: int) -> bytes:
        if not isinstance(vector, bytes) or zlib.crc32(vector) != checksum:
            raise self._damaged("a vector's checksum fails")
        return vector

    def _item(self, row: Sequence[Any]) -> Item:
        return Item._make([*row[:5], self._checked(*row[5:])])

    def _items(self, where: str, *values: Any) -> list[Item]:
        return [*map(self._item, self._db.execute(f"SELECT {_COLUMNS} FROM {where}", values))]

    def items(self) -> list[Item]:
        return self._items("images ORDER BY row")

    def get(self, name: str) -> Item | None:
        return next(iter(self._items(f"images WHERE id = {_TEXT}", _bound(name))), None)

    def at(self, row: int) -> Item | None:
        return next(iter(self._items("images WHERE row = ?", row)), None)

    def with_digest(self, digest: str) -> list[Item]:
        return self._items("images WHERE digest = ?", digest)

    def labels(self) -> dict[str, str | None]:
        return dict(self._db.execute("SELECT id, label FROM images ORDER BY row"))

    def ids_starting(self, prefix: str) -> list[str]:
        start: Any = _bound(prefix)
        query = f"SELECT id FROM images WHERE id >= {_TEXT} AND id < {_TEXT}"
        return [name for (name,) in self._db.execute(query, (start, start + b"\xff"))]

    def vectors(self, width: int, after: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield runs of row numbers above ``after``, each with its ``(rows, width)`` vectors."""
        query = "SELECT row, vector, checksum FROM images WHERE row > ? ORDER BY row"
        cursor = self._db.execute(query, (after,))
        while rows := cursor.fetchmany(_ROWS_AT_ONCE):
            data = b"".join(self._checked(vector, checksum) for _, vector, checksum in rows)
            yield np.array([row[0] for row in rows]), np.frombuffer(data, "<f4").reshape(-1, width)

    def _insert(self, table: str, key: str, number: int | None, items: Iterable[Item]) -> None:
        places = f"?, {_TEXT}, {_TEXT}, {_TEXT}, ?, ?, ?, ?"
        query = f"INSERT INTO {table} ({key}, {_COLUMNS}) VALUES ({places})"
        self._db.executemany(query, ((number, *_values(item)) for item in items))

    def insert(self, items: Iterable[Item]) -> None:
        self._insert("images", "row", None, items)

    def delete(self, ids: Iterable[str]) -> None:
        self._db.executemany(f"DELETE FROM images WHERE id = {_TEXT}", ([_bound(n)] for n in ids))

    def keep(self, step: Step, *, last: bool = False) -> None:
        """Make ``step`` the next one that ``restore`` undoes, or else the last."""
        end = "min(step) - 1" if last else "max(step) + 1"
        (number,) = self._db.execute(f"SELECT coalesce({end}, 0) FROM steps").fetchone()
        texts = json.dumps(vars(step.settings)), json.dumps(step.added)
        self._db.execute("INSERT INTO steps VALUES (?, ?, ?)", (number, *texts))
        self._insert("kept", "step", number, step.dropped)

    def take_step(self) -> Step | None:
        """Remove the next step to undo, and return it."""
        if not (found := self._db.execute("SELECT * FROM steps ORDER BY step DESC").fetchone()):
            return None
        number, settings, added = found
        dropped = self._items("kept WHERE step = ? ORDER BY rowid", number)
        for table in ("steps", "kept"):
            self._db.execute(f"DELETE FROM {table} WHERE step = ?", (number,))
        return Step(self._parsed(settings), dropped, json.loads(added))

    def forget_old_steps(self) -> None:
        """Leave only the ``MOST_STEPS`` that ``restore`` would undo first."""
        latest = f"SELECT step FROM steps ORDER BY step DESC LIMIT {MOST_STEPS}"
        for table in ("kept", "steps"):
            self._db.execute(f"DELETE FROM {table} WHERE step NOT IN ({latest})")

    def needed_files(self) -> Files:
        earlier = [self._parsed(text) for (text,) in self._db.execute("SELECT settings FROM steps")]
        now = self.settings
        return dict(ChainMap(now.model, now.index, *(settings.model for settings in earlier)))
