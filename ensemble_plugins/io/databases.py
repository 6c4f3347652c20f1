"""Opening SQLite files, and the caches that are kept in them."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

MOST_CACHE_BYTES = 2 << 30
_PAGE_BYTES, _PATIENCE_SECONDS = 4096, 60


def address(path: Path, mode: str) -> str:
    """Return an absolute path's URI. SQLite takes a Windows server's name only inside the path."""
    return f"{re.sub('^file://(?!/)', 'file:////', path.as_uri())}?mode={mode}"


def is_damage(error: Exception) -> bool:
    name = getattr(error, "sqlite_errorname", "")
    return name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR"))


def _pragma(database: sqlite3.Connection, name: str) -> int:
    return database.execute(f"PRAGMA {name}").fetchone()[0]


def _drop_oldest(database: sqlite3.Connection, table: str) -> None:
    """Keep the cache within its bound. SQLite fills the freed pages before it grows the file."""
    most = MOST_CACHE_BYTES // _PAGE_BYTES
    an_eighth = f"SELECT count(*) / 8 + 1 FROM {table}"
    oldest = f"SELECT rowid FROM {table} ORDER BY rowid LIMIT ({an_eighth})"
    while _pragma(database, "page_count") - _pragma(database, "freelist_count") > most:
        if not database.execute(f"DELETE FROM {table} WHERE rowid IN ({oldest})").rowcount:
            break
    database.commit()
    if _pragma(database, "page_count") > 1.25 * most:
        database.execute("VACUUM")


@contextmanager
def cache_table(path: Path, table: str, columns: str) -> Iterator[sqlite3.Connection]:
    """Yield a database of ours that has this table, and commit what the block writes.

    A cache saves only time. So one that is damaged is deleted, and is made anew by its next use.
    Wrap this in ``suppress(OSError, sqlite3.Error)``.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists() and path.stat().st_size % _PAGE_BYTES:  # SQLite would read zeros for the rest
        path.unlink()
    try:
        with closing(sqlite3.connect(path, _PATIENCE_SECONDS)) as database:
            database.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
            database.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
            yield database
            _drop_oldest(database, table)
    except sqlite3.DatabaseError as error:
        if is_damage(error):
            path.unlink(missing_ok=True)
        raise
