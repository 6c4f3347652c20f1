"""The one pass over a data set's images, which checks each file and notes what it shows."""

import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import imagehash
import numpy as np
from PIL import Image

from ensemble_plugins.io.digests import file_digest
from ensemble_plugins.io.images import image_size, read_preview
from ensemble_plugins.io.once import once
from ensemble_plugins.io.parallel import in_threads
from ensemble_plugins.io.progress import track
from ensemble_plugins.io.remembered import recall, remember

_SIDE, _HASH_SIDE = 64, 16
_PACKED = struct.Struct("<32s2I32s12s96s64s")
OUTLINE_SIDE = 8
_MIRRORS = ("FLIP_LEFT_RIGHT", "FLIP_TOP_BOTTOM", "ROTATE_180")
_AT_ONCE = 256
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
    mirrored: bytes
    """The hashes of the picture mirrored from left to right, from top to bottom, and both ways."""
    outline: bytes
    """The picture in 8 x 8 grey pixels, or zeros if it is blank."""


_KNOWN: dict[Path, tuple[str, ImageFacts]] = {}


def inspect_image(path: Path) -> ImageFacts:
    """Decode an image, and raise an error that names it if it is damaged."""
    preview = read_preview(path, _SIDE)
    grey = preview.convert("L")
    views = grey, *(grey.transpose(Image.Transpose[name]) for name in _MIRRORS)
    bits = np.stack([imagehash.phash(view, _HASH_SIDE).hash for view in views])
    is_shown = np.asarray(grey).std() >= _BLANK
    hashes = np.packbits(bits & is_shown).tobytes()
    outline = (np.asarray(grey.reduce(_SIDE // OUTLINE_SIDE)) * is_shown).tobytes()
    digest, colours = bytes.fromhex(file_digest(path)), preview.reduce(_SIDE // 2).tobytes()
    return ImageFacts(digest, image_size(path), hashes[:32], colours, hashes[32:], outline)


def _stamp(path: Path) -> str:
    try:
        status = path.stat()
    except FileNotFoundError:
        raise FileNotFoundError(f"no image at {path}") from None
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _inspect_packed(path: Path) -> bytes:
    digest, size, *looks = inspect_image(path)
    return _PACKED.pack(digest, *size, *looks)


def _learn(stamps: dict[Path, str]) -> Iterator[Path]:
    """Fill in the facts of these files, and yield each path to show the progress.

    Each rank starts at its own place, and finds in the cache what the others have done by then.
    """
    paths, rank, ranks = list(stamps), os.environ.get("RANK", 0), os.environ.get("WORLD_SIZE", 1)
    chunks = [paths[start : start + _AT_ONCE] for start in range(0, len(paths), _AT_ONCE)]
    first = len(chunks) * int(rank) // int(ranks)
    for chunk in chunks[first:] + chunks[:first]:
        packed = recall({path: stamps[path] for path in chunk})
        yield from list(packed)
        new = [path for path in chunk if path not in packed]
        for path, facts in zip(new, in_threads(_inspect_packed, new), strict=True):
            packed[path] = facts
            yield path
        if new:
            remember({path: (stamps[path], packed[path]) for path in new})
        for path, facts in packed.items():
            digest, width, height, *looks = _PACKED.unpack(facts)
            _KNOWN[path] = stamps[path], ImageFacts(digest, (width, height), *looks)


def inspect_images(paths: Sequence[Path]) -> list[ImageFacts]:
    """Return the facts of each image. A file is read again only if it has changed."""
    seen: set[Path] = once(inspect_images, set)
    stamps = {path: _stamp(path) for path in paths if path not in seen}
    if new := {path: stamp for path, stamp in stamps.items() if _KNOWN.get(path, [0])[0] != stamp}:
        for _ in track(_learn(new), "check images", len(new)):
            pass
    seen.update(stamps)
    return [_KNOWN[path][1] for path in paths]
