"""Writes that either happen whole or leave what was there."""

import errno
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_SCRATCH = ".partial-"


@contextmanager
def naming_full_disk(path: Path) -> Iterator[None]:
    """Report a write that found no room by ``path``, unless a file is already named."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM or _SCRATCH in str(path):  # an outer block will name it
            raise
        raise OSError(
            f"cannot write {path} ({error.strerror}): free some space, or write elsewhere"
        ) from error


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move it to ``path`` if the block ends without an error.

    Write a file there to replace a file. A folder can only take the place of an empty one.
    """
    path = path.resolve()
    with naming_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=path.parent))
        try:
            yield scratch / path.name
            os.replace(scratch / path.name, path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with staged(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON, in which a measure that is not defined is null."""
    return json.dumps(_without_nan(value), indent=indent)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def require_unused(path: Path) -> None:
    """Refuse an output path that already holds something."""
    if path.is_file() or (path.is_dir() and any(path.iterdir())):
        raise FileExistsError(f"{path} already exists: name a new place, or remove it first")
