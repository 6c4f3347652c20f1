"""A gallery's folder: its database, and subfolders for its model and index that never change."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ensemble_plugins.app.gallery import journal
from ensemble_plugins.app.gallery.store import Files, Store
from ensemble_plugins.app.stored.indexes import MANIFEST, earlier_files, migrate
from ensemble_plugins.io.atomic import write_json
from ensemble_plugins.io.locks import folder_lock

FORMAT_VERSION = 3
DATABASE = "gallery.sqlite"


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


def _in_use(folder: Path) -> Files:
    if not (folder / DATABASE).exists():
        return earlier_files(folder) if _version(folder) in (1, 2) else {}
    store = open_store(folder)
    with closing(store), store.transaction():
        return store.needed_files()


def _sweep(folder: Path) -> None:
    """What cannot be deleted now stays noted. Windows keeps a file that a reader has open."""
    with suppress(OSError, ValueError):
        if (folder / journal.JOURNAL).exists():
            journal.sweep(folder, _in_use(folder))


def _refuse_other_files(folder: Path) -> None:
    """Refuse to make a gallery among a user's files. Another writer may be making it too."""
    if exists(folder):
        return
    visible = [path for path in folder.iterdir() if not path.name.startswith(".")]
    ours = {name.partition("/")[0] for name in journal.noted(folder)}
    if any(path.name not in ours and path.exists() for path in visible) and not exists(folder):
        raise FileExistsError(f"{folder} holds other files than an index: name a new folder")


@contextmanager
def updating(folder: Path) -> Iterator[Store]:
    """Keep other writers waiting, and yield the store inside a transaction.

    A new or migrated database gets its name only once the update has succeeded.
    """
    folder.mkdir(parents=True, exist_ok=True)
    _refuse_other_files(folder)
    with folder_lock(folder):
        before, scratch = _in_use(folder), None
        try:
            if not (folder / DATABASE).exists():
                scratch = journal.new_scratch(folder) / DATABASE
                scratch.touch()  # with the user's umask, which SQLite would narrow
            store = open_store(folder, scratch)
            with closing(store), store.transaction():
                yield store
                spent = before.keys() - store.needed_files().keys()
                journal.note(folder, {name: before[name] for name in spent})
            if scratch:
                scratch.rename(folder / DATABASE)
            if _version(folder) != FORMAT_VERSION:  # so that an earlier release asks for an upgrade
                write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION})
        finally:
            _sweep(folder)
