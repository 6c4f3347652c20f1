"""Teachers' vectors on disk, found by the content of the teacher and of the image."""

import hashlib
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress

import numpy as np
import platformdirs
import torch

from ensemble_plugins.io.databases import cache_table
from ensemble_plugins.teachers.teacher import Teacher

Entry = tuple[np.ndarray, float]
"""An image's vector, and the seconds that it took to compute."""
_FILE = "teachers-1.sqlite"


def _weights_digest(teacher: Teacher) -> bytes:
    digest = hashlib.sha256(repr(teacher.network).encode())
    for value in teacher.network.state_dict().values():
        digest.update(value.cpu().flatten().contiguous().view(torch.uint8).numpy())
    return digest.digest()


class VectorCache:
    """``settings`` is all else that decides the vectors, such as the precision.

    A cache that cannot be read or written costs only time, so such faults are passed over.
    """

    def __init__(self, teacher: Teacher, settings: object) -> None:
        scale = [teacher.normalisation.get(key) for key in ("mean", "std")]
        text = repr((scale, teacher.size, settings)).encode()
        self.key = hashlib.sha256(_weights_digest(teacher) + text).digest()
        self.path = platformdirs.user_cache_path("ensemble-plugins") / _FILE

    def _database(self) -> AbstractContextManager[sqlite3.Connection]:
        columns = "teacher, image, vector, seconds, PRIMARY KEY (teacher, image)"
        return cache_table(self.path, "vectors", columns)

    def read(self, images: Sequence[bytes]) -> dict[bytes, Entry]:
        """Return the entries that exist, by the images' digests."""
        query = "SELECT image, vector, seconds FROM vectors WHERE teacher = ? AND image = ?"
        rows = []
        with suppress(OSError, sqlite3.Error), self._database() as database:
            rows = [database.execute(query, (self.key, image)).fetchone() for image in images]
        return {row[0]: (np.frombuffer(row[1], np.float16), row[2]) for row in rows if row}

    def write(self, entries: Iterable[tuple[bytes, Entry]]) -> None:
        rows = [
            (self.key, image, vector.tobytes(), seconds) for image, (vector, seconds) in entries
        ]
        with suppress(OSError, sqlite3.Error), self._database() as database:
            database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?, ?)", rows)
