"""Resized copies of images that are slow to decode, kept on disk for the length of a command.

Loader workers, ranks and the runs of a comparison share them. A copy is lossless, so no result
depends on whether one was kept.
"""

import hashlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

FOLDER = ".copies"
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
            self.folder.mkdir(exist_ok=True)
            if shutil.disk_usage(self.folder).free > self.reserve:
                image.save(scratch := f"{copy}.{os.getpid()}.{threading.get_ident()}", "PPM")
                os.replace(scratch, copy)


_current: ContextVar[Copies | None] = ContextVar("copies", default=None)


def current_copies() -> Copies | None:
    return _current.get()


@contextmanager
def keeping_copies(work_dir: Path) -> Iterator[None]:
    """Keep copies in ``work_dir``, in at most half of the free space. The outermost call counts."""
    if _current.get():
        yield
        return
    work_dir = work_dir.absolute()
    existing = next(folder for folder in (work_dir, *work_dir.parents) if folder.exists())
    reserve = max(_LEAST_FREE_BYTES, shutil.disk_usage(existing).free // 2)
    token = _current.set(Copies(work_dir / FOLDER, reserve))
    try:
        yield
    finally:
        _current.reset(token)
        shutil.rmtree(work_dir / FOLDER, ignore_errors=True)
