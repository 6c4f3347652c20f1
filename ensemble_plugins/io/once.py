"""Reading a thing once in a command, so that all its steps see the same data."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
_read: ContextVar[dict[Hashable, Any] | None] = ContextVar("read", default=None)


@contextmanager
def reading_once() -> Iterator[None]:
    token = _read.set({})
    try:
        yield
    finally:
        _read.reset(token)


def once(key: Hashable, read: Callable[[], T]) -> T:
    """Return ``read()``, or inside ``reading_once`` what it first gave. Callers share that."""
    if (known := _read.get()) is None:
        return read()
    if key not in known:
        known[key] = read()
    return known[key]
