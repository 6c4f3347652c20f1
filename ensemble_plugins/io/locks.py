"""The lock by which the writers of a folder take turns."""

from pathlib import Path

from filelock import BaseFileLock, FileLock


def folder_lock(folder: Path, timeout: float = -1) -> BaseFileLock:
    """Return the folder's lock. Ours is an empty file, and taking a lock may empty another."""
    if (path := folder / ".lock").exists() and path.stat().st_size:
        raise FileExistsError(f"{path} is another program's, and would be lost: use another folder")
    return FileLock(path, timeout=timeout)
