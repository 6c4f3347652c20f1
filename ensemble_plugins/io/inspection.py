"""The one pass over a data set's images, which checks each file and notes what it shows."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import imagehash
import numpy as np

from ensemble_plugins.io.digests import file_digest
from ensemble_plugins.io.images import image_size, read_preview
from ensemble_plugins.io.progress import track

_SIDE, _HASH_SIDE = 64, 16
_BLANK = 2  # grey levels of contrast, below which a hash would describe nothing but noise


class ImageFacts(NamedTuple):
    digest: bytes
    """The file's SHA-256."""
    size: tuple[int, int]
    """The upright width and height."""
    pattern: bytes
    """A perceptual hash of 256 bits. A blank picture has zeros."""
    colours: bytes
    """The mean red, green and blue of each quarter of the picture, which the hash ignores."""


_KNOWN: dict[Path, tuple[tuple[int, ...], ImageFacts]] = {}


def inspect_image(path: Path) -> ImageFacts:
    """Decode an image, and raise an error that names it if it is damaged."""
    preview = read_preview(path, _SIDE)
    grey = preview.convert("L")
    bits = imagehash.phash(grey, _HASH_SIDE).hash & (np.asarray(grey).std() >= _BLANK)
    digest, colours = bytes.fromhex(file_digest(path)), preview.reduce(_SIDE // 2).tobytes()
    return ImageFacts(digest, image_size(path), np.packbits(bits).tobytes(), colours)


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except FileNotFoundError:
        raise FileNotFoundError(f"no image at {path}") from None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def inspect_images(paths: Sequence[Path]) -> list[ImageFacts]:
    """Return the facts of each image. A process reads a file again only if it has changed."""
    stamps = {path: _stamp(path) for path in paths}
    new = [path for path, stamp in stamps.items() if _KNOWN.get(path, [None])[0] != stamp]
    for path in track(new, "check images", len(new)) if new else ():
        _KNOWN[path] = stamps[path], inspect_image(path)
    return [_KNOWN[path][1] for path in paths]
