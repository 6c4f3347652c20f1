"""What the check of each image found, kept in the user's cache folder for later commands."""

import hashlib
import sqlite3
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from ensemble_plugins.io.databases import cache_table

_FILE = "images-3.sqlite"  # the number changes with what is noted of an image


def _database() -> AbstractContextManager[sqlite3.Connection]:
    path = user_cache_path("ensemble-plugins") / _FILE
    return cache_table(path, "images", "path BLOB PRIMARY KEY, stamp TEXT, facts BLOB")


def recall(stamps: Mapping[Path, str]) -> dict[Path, bytes]:
    """Return what was remembered of the files that are unchanged. A broken cache knows nothing."""
    found = {}
    with suppress(OSError, sqlite3.Error), _database() as database:
        for path, stamp in stamps.items():
            query = "SELECT facts FROM images WHERE path = ? AND stamp = ?"
            if row := database.execute(query, (bytes(path.absolute()), stamp)).fetchone():
                found[path] = row[0]
    return found


def remember(facts: Mapping[Path, tuple[str, bytes]]) -> None:
    """Store each file's stamp and facts, if the cache can be written."""
    with suppress(OSError, sqlite3.Error), _database() as database:
        rows = [(bytes(path.absolute()), *row) for path, row in facts.items()]
        database.executemany("INSERT OR REPLACE INTO images VALUES (?, ?, ?)", rows)


def remembered(key: bytes, find: Callable[[], bytes]) -> bytes:
    """Return ``find()``, or what it gave an earlier command. ``key`` is all that decides it."""
    name = Path(Path.cwd().anchor, hashlib.sha256(key).hexdigest())
    if (found := recall({name: ""}).get(name)) is None:
        remember({name: ("", found := find())})
    return found
