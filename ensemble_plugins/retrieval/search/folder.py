"""A gallery's folder: its database, and subfolders for its model and index that never change."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ensemble_plugins.io.atomic import staged, write_json
from ensemble_plugins.io.digests import file_digest
from ensemble_plugins.retrieval.search.migration import MANIFEST, migrate
from ensemble_plugins.retrieval.search.store import SUBFOLDER, Files, Store

FORMAT_VERSION = 3
DATABASE, _LOCK, _UNFINISHED = "gallery.sqlite", ".lock", ".partial-gallery.sqlite"


def exists(folder: Path) -> bool:
    return (folder / DATABASE).exists() or (folder / MANIFEST).exists()


def _version(folder: Path) -> int | None:
    """Return the manifest's version, which is all that it holds from version 3 on."""
    if not (path := folder / MANIFEST).exists():
        return None
    try:
        version = json.loads(path.read_bytes())["format_version"]
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is damaged: run `index` into a new folder") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version!r} and this release reads up to version "
            f"{FORMAT_VERSION}: upgrade ensemble-plugins"
        )
    return version


def open_store(folder: Path, scratch: Path | None = None) -> Store:
    """Open a gallery. One of an earlier version is copied into ``scratch`` or a temporary file."""
    version = _version(folder)
    if (folder / DATABASE).exists():
        return Store(folder, folder / DATABASE)
    if version == FORMAT_VERSION:
        raise ValueError(f"{folder / DATABASE} is missing: run `index` into a new folder")
    if version is None and scratch is None:
        raise FileNotFoundError(f"no index in {folder}: make one with `index`")
    store = Store(folder, scratch, new=True)
    if version:
        with store.transaction():
            migrate(store, with_kept=scratch is not None)
    return store


def stamp(folder: Path) -> object:
    """Return a value that changes when an open store is no longer the gallery's, or ours."""
    with suppress(OSError):
        return os.getpid(), os.stat(os.path.join(folder, DATABASE)).st_ino
    with suppress(OSError):
        status = (folder / MANIFEST).stat()
        return os.getpid(), status.st_ino, status.st_mtime_ns
    return None


def write_files(folder: Path, write: Callable[[Path], object]) -> Files:
    """Let ``write`` fill a new subfolder, and return its files once they are on the disk."""
    name, files = uuid.uuid4().hex, {}
    with staged(folder / name) as scratch:
        scratch.mkdir()
        write(scratch)
        for path in sorted(scratch.iterdir()):
            files[f"{name}/{path.name}"] = file_digest(path)
            with path.open("r+b") as file:
                os.fsync(file)
    return files


def _is_ours(path: Path) -> bool:
    return path.match(".partial-*") or (path.is_dir() and bool(SUBFOLDER.fullmatch(path.name)))


def _remove(path: Path) -> None:
    with suppress(OSError):  # Windows keeps what a reader has open
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _sweep(store: Store) -> None:
    with store.transaction():
        needed = {store.folder / name for name in store.needed_files()}
    for path in filter(_is_ours, store.folder.iterdir()):
        holds_some = any(file.parent == path for file in needed)
        for spent in set(path.iterdir()) - needed if holds_some else [path]:
            _remove(spent)


@contextmanager
def updating(folder: Path) -> Iterator[Store]:
    """Keep other writers waiting, and yield the store inside a transaction.

    A new or migrated database gets its name only once the update has succeeded.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if not exists(folder):  # an interrupted first run leaves only files of ours
        others = [p for p in folder.iterdir() if not (_is_ours(p) or p.name.startswith("."))]
        if others and not exists(folder):
            raise FileExistsError(f"{folder} holds other files than an index: name a new folder")
    with FileLock(folder / _LOCK):
        scratch, is_new = folder / _UNFINISHED, not (folder / DATABASE).exists()
        for leftover in folder.glob(f"{_UNFINISHED}*"):
            leftover.unlink()
        before = set(folder.iterdir())
        try:
            if is_new:
                scratch.touch()  # with the user's umask, which SQLite would narrow
            store = open_store(folder, scratch)
            try:
                with store.transaction():
                    yield store
            finally:
                store.close()
        except Exception:  # after an interrupt, which may follow the commit, the next update sweeps
            for path in filter(_is_ours, set(folder.iterdir()) - before):
                _remove(path)
            raise
        if is_new:
            scratch.rename(folder / DATABASE)
        if _version(folder) != FORMAT_VERSION:  # so that an earlier release asks for an upgrade
            write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION})
        _sweep(open_store(folder))
