"""The record of what an update of a gallery may have to delete. Nothing else is ever deleted.

An update notes a file before it appears, or before the gallery stops using it. The next update
can therefore clear up after one that was killed. Use these functions only under the folder's lock.
"""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from ensemble_plugins.app.gallery.store import FILE, SUBFOLDER, Files
from ensemble_plugins.io.atomic import naming_full_disk
from ensemble_plugins.io.digests import file_digest

JOURNAL = ".ensemble-plugins-journal"
_SCRATCH = re.compile(rf"\.partial-{SUBFOLDER.pattern}")


def note(folder: Path, files: Files) -> None:
    """Record files of ours. Each line begins anew, since a killed writer may leave half of one."""
    if files:
        with naming_full_disk(folder), (folder / JOURNAL).open("a", encoding="utf-8") as journal:
            journal.writelines(f"\n{name} {digest}" for name, digest in files.items())


def noted(folder: Path) -> Files:
    lines = (folder / JOURNAL).read_text("utf-8").split("\n") if (folder / JOURNAL).exists() else []
    return {name: digest for name, _, digest in (line.partition(" ") for line in lines)}


def new_scratch(folder: Path) -> Path:
    """Make a folder that the sweep deletes, with all that is still in it."""
    scratch = folder / f".partial-{uuid.uuid4().hex}"
    note(folder, {scratch.name: ""})
    with naming_full_disk(folder):
        scratch.mkdir()
    return scratch


def write_files(folder: Path, write: Callable[[Path], object]) -> Files:
    """Let ``write`` fill a new subfolder, and return its files once they are on the disk."""
    name, scratch, files = uuid.uuid4().hex, new_scratch(folder), {}
    with naming_full_disk(folder):
        write(scratch)
        for path in sorted(scratch.iterdir()):
            files[f"{name}/{path.name}"] = file_digest(path)
            with path.open("r+b") as file:
                os.fsync(file)
    note(folder, files)
    scratch.rename(folder / name)
    return files


def sweep(folder: Path, in_use: Collection[str]) -> None:
    """Delete what was noted and is not in use. A file that has changed since is left."""
    for name, digest in noted(folder).items():
        path = folder / name
        if _SCRATCH.fullmatch(name) and path.is_dir():
            shutil.rmtree(path)
        elif FILE.fullmatch(name) and name not in in_use:
            if path.is_file() and file_digest(path) == digest:
                path.unlink()
            with suppress(OSError):  # it holds more
                path.parent.rmdir()
    (folder / JOURNAL).unlink()
