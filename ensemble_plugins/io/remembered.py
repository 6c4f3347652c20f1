"""What the check of each image found, kept in the user's cache folder for later commands."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

_FILE = "images-1.sqlite"  # the number changes with what is noted of an image
_TABLE = "CREATE TABLE IF NOT EXISTS images (path BLOB PRIMARY KEY, stamp TEXT, facts BLOB)"


@contextmanager
def _database(create: bool) -> Iterator[sqlite3.Connection]:
    path = user_cache_path("ensemble-plugins", ensure_exists=create) / _FILE
    address = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'ro'}"
    with closing(sqlite3.connect(address, uri=True)) as database, database:
        yield database


def recall(stamps: Mapping[Path, str]) -> dict[Path, bytes]:
    """Return what was remembered of the files that are unchanged. A broken cache knows nothing."""
    found = {}
    with suppress(OSError, sqlite3.Error), _database(create=False) as database:
        for path, stamp in stamps.items():
            query = "SELECT facts FROM images WHERE path = ? AND stamp = ?"
            if row := database.execute(query, (bytes(path.absolute()), stamp)).fetchone():
                found[path] = row[0]
    return found


def remember(facts: Mapping[Path, tuple[str, bytes]]) -> None:
    """Store each file's stamp and facts, if the cache can be written."""
    with suppress(OSError, sqlite3.Error), _database(create=True) as database:
        database.execute(_TABLE)
        rows = [(bytes(path.absolute()), *row) for path, row in facts.items()]
        database.executemany("INSERT OR REPLACE INTO images VALUES (?, ?, ?)", rows)
