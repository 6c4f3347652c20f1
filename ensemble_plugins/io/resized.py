"""Resized copies of images that are slow to decode, kept on disk for the length of a command.

Loader workers, ranks and the runs of a comparison share them. A copy is lossless, so no result
depends on whether one was kept.
"""

import hashlib
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from PIL import Image

FOLDER = ".ensemble-plugins-copies"
_MARK, _IMAGES, _SPENT = "written-by-ensemble-plugins", "images", "spent"
_LEAST_FREE_BYTES = 2 << 30
# A generous price for reading a copy back. An image that decodes faster gets none.
_SECONDS_TO_OPEN, _PIXELS_A_SECOND = 2e-4, 30e6


@dataclass(frozen=True)
class Copies:
    folder: Path
    reserve: int
    """The bytes that must stay free on the disk, for checkpoints and for everything else."""

    def get(self, path: Path, recipe: str, make: Callable[[], Image.Image]) -> Image.Image:
        """Return ``make()``, an RGB image that depends only on the file and on ``recipe``."""
        try:
            status = path.stat()
        except OSError:
            return make()  # which names the fault
        key = repr((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns, recipe))
        copy = os.path.join(self.folder, hashlib.sha256(key.encode()).hexdigest())
        with suppress(OSError), open(copy, "rb") as file:
            (kept := Image.open(file, formats=["PPM"])).load()
            return kept
        started, image = time.thread_time(), make()
        price = _SECONDS_TO_OPEN + image.width * image.height / _PIXELS_A_SECOND
        if time.thread_time() - started > price:
            self._keep(image, copy)
        return image

    def _keep(self, image: Image.Image, copy: str) -> None:
        with suppress(OSError):
            is_ours = self.folder.with_name(_MARK).exists()
            if is_ours and shutil.disk_usage(self.folder).free > self.reserve:
                image.save(scratch := f"{copy}.{os.getpid()}.{threading.get_ident()}", "PPM")
                os.replace(scratch, copy)


_current: ContextVar[Copies | None] = ContextVar("copies", default=None)


def current_copies() -> Copies | None:
    return _current.get()


def _discard(folder: Path) -> None:
    """Delete the copies. They are moved first, so that a loader's worker can add no more."""
    shutil.rmtree(folder / _SPENT, ignore_errors=True)
    with suppress(OSError):
        (folder / _IMAGES).rename(folder / _SPENT)
    shutil.rmtree(folder / _SPENT, ignore_errors=True)


def _discard_when_stopped(folder: Path, stack: ExitStack) -> None:
    """Until ``stack`` closes, have a signal that would end the process discard the copies first."""
    owner = os.getpid()

    def stop(number: int, frame: object) -> None:
        try:
            if os.getpid() == owner:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch raises as its workers end
                _discard(folder)
                _unmark(folder)
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    if os.name == "posix" and threading.current_thread() is threading.main_thread():
        for number in signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, stop))


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _unmark(folder: Path) -> None:
    with suppress(OSError):
        if os.listdir(folder) == [_MARK]:
            (folder / _MARK).unlink()
    _remove_if_empty(folder)


def _claim(folder: Path, stack: ExitStack) -> None:
    """Make the folder, or take over a killed command's, and delete it when ``stack`` closes.

    The mark says that the folder is ours. Whoever holds its lock deletes it, and others share it.
    """
    for absent in reversed([path for path in folder.parents if not path.exists()]):
        stack.callback(_remove_if_empty, absent)
    with suppress(FileExistsError):
        folder.mkdir(parents=True)
        (folder / _MARK).touch()
    if (folder / _MARK).exists():
        (lock := FileLock(folder / _MARK)).acquire(timeout=0)
        _discard_when_stopped(folder, stack)
        stack.callback(_unmark, folder)
        stack.callback(lock.release)
        stack.callback(_discard, folder)
        (folder / _IMAGES).mkdir(exist_ok=True)


@contextmanager
def keeping_copies(work_dir: Path) -> Iterator[None]:
    """Keep copies in ``work_dir``, in at most half of the free space. The outermost call counts."""
    with ExitStack() as stack:
        if not _current.get():
            folder = work_dir.absolute() / FOLDER
            with suppress(OSError):  # another rank has the lock, or nothing can be written
                _claim(folder, stack)
            existing = next(parent for parent in folder.parents if parent.exists())
            reserve = max(_LEAST_FREE_BYTES, shutil.disk_usage(existing).free // 2)
            stack.callback(_current.reset, _current.set(Copies(folder / _IMAGES, reserve)))
        yield
