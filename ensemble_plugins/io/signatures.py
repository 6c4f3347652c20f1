"""A few bytes that describe each image, and the search for those that look alike."""

import os
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from ensemble_plugins.io.inspection import inspect_images

_FILE, _PATTERN, _COLOURS = slice(0, 8), slice(8, 40), slice(40, 52)
CLASS = slice(52, 56)
"""A checksum of the class's name, or zeros. The file's digest, hash and colours precede it."""
SIGNATURE_BYTES = CLASS.stop
"""What is kept of a signature. The hashes of the picture's mirror images follow."""
COPY_BITS = 16
"""How many bits of the hash a copy may differ in: no more than the hash has rows."""
_MOST_PARTNERS = 16  # enough to join a crowd, all of whose pairs would fill the memory
_BLOCK, _MIRRORED_BYTES = 256, 96


def signatures_of(paths: Sequence[Path], labels: Sequence[str] = ()) -> np.ndarray:
    """Return a row of bytes for each image, from which the picture cannot be rebuilt."""
    tags = [zlib.crc32(os.fsencode(label)).to_bytes(4) for label in labels or [""] * len(paths)]
    rows = (
        facts.digest[_FILE] + facts.pattern + facts.colours + tag + facts.mirrored
        for facts, tag in zip(inspect_images(paths), tags, strict=True)
    )
    return _rows(b"".join(rows), SIGNATURE_BYTES + _MIRRORED_BYTES)


def _rows(data: bytes, width: int = SIGNATURE_BYTES) -> np.ndarray:
    return np.frombuffer(data, np.uint8).reshape(-1, width)


def _kept(signatures: np.ndarray) -> bytes:
    return signatures[:, :SIGNATURE_BYTES].tobytes()


def file_ids(signatures: np.ndarray) -> np.ndarray:
    """Return a number for each image that only files with the same bytes share."""
    return signatures[:, _FILE].copy().view(">u8")[:, 0].astype(np.uint64)


def may_share_class(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Return whether each pair of images has one class, or lacks a class on either side."""
    ours, theirs = ours[:, CLASS], theirs[:, CLASS]
    return (ours == theirs).all(1) | ~ours.any(1) | ~theirs.any(1)


def first_partners(rows: np.ndarray) -> np.ndarray:
    return np.arange(len(rows)) - rows.searchsorted(rows) < _MOST_PARTNERS


def alike(ours: np.ndarray, theirs: np.ndarray, limits: tuple[int, int]) -> np.ndarray:
    """Return the ``(2, n)`` pairs that differ in at most so many bits, and levels of a colour."""
    return _alike(_kept(ours), _kept(theirs), *limits)


@lru_cache(maxsize=32)
def _alike(ours: bytes, theirs: bytes, most_bits: int, most_levels: int) -> np.ndarray:
    """Only images of similar brightness meet."""

    def by_brightness(data: bytes) -> tuple[np.ndarray, ...]:
        rows = _rows(data)
        brightness, shown = rows[:, _COLOURS].mean(1), np.flatnonzero(rows[:, _PATTERN].any(1))
        order = shown[brightness[shown].argsort(kind="stable")]
        signs = 2 * np.unpackbits(rows[order, _PATTERN], axis=1).view(np.int8) - 1
        return order, brightness[order], signs, rows[order, _COLOURS].astype(np.int16)

    (left, light, signs, colours), (right, *others) = by_brightness(ours), by_brightness(theirs)
    pairs = [np.empty((2, 0), int)]
    for start in range(0, len(left), _BLOCK):
        block = slice(start, start + _BLOCK)
        low = others[0].searchsorted(light[block][0] - most_levels)
        high = others[0].searchsorted(light[block][-1] + most_levels, "right")
        agreement = signs[block].astype(np.float32) @ others[1][low:high].T.astype(np.float32)
        rows, columns = np.nonzero(agreement >= signs.shape[1] - 2 * most_bits)
        rows, columns = rows + start, columns + low
        close = abs(colours[rows] - others[2][columns]).max(1) <= most_levels
        rows, columns = rows[close], columns[close]
        first = first_partners(rows)
        pairs.append(np.stack([left[rows[first]], right[columns[first]]]))
    return np.concatenate(pairs, 1)


def _turns(rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the hashes and colours of the pictures in all eight turns and mirror images.

    The first is upright. A transposed picture has the transposed hash.
    """
    patterns = rows[:, _PATTERN], *np.split(rows[:, SIGNATURE_BYTES:], 3, axis=1)
    for pattern, axes in zip(patterns, ((), (2,), (1,), (1, 2)), strict=True):
        colours = np.flip(rows[:, _COLOURS].reshape(-1, 2, 2, 3), axes)
        bits = np.unpackbits(pattern, axis=1).reshape(-1, 16, 16).swapaxes(1, 2)
        yield pattern, colours.reshape(-1, 12)
        yield np.packbits(bits.reshape(-1, 256), axis=1), colours.swapaxes(1, 2).reshape(-1, 12)


def _sharing_a_row(ours: np.ndarray, theirs: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the pairs of hashes that agree in one of their 16 rows, for a block at a time.

    Hashes that differ in fewer than 16 bits must, so the other pairs need no look.
    """
    words = [
        each.view(np.uint16) + (np.arange(16, dtype=np.int32) << 16) for each in (ours, theirs)
    ]
    columns = np.zeros(16 << 16, np.int32)  # 0 for a blank, or a row that theirs lack
    known = np.unique(words[1])
    columns[known] = np.arange(1, len(known) + 1)

    def table(rows: np.ndarray, hashes: np.ndarray) -> csr_array:
        found = (columns[rows] * hashes.any(1, keepdims=True)).ravel()
        starts = np.arange(0, len(found) + 1, 16)
        marks = csr_array((found > 0, found, starts), (len(rows), len(known) + 1))
        marks.eliminate_zeros()
        return marks

    holders = table(words[1], theirs).T.tocsr()
    for start in range(0, len(ours), _BLOCK):
        block = slice(start, start + _BLOCK)
        shared = (table(words[0][block], ours[block]) @ holders).tocoo()
        yield shared.row + start, shared.col


def alike_when_turned(ours: np.ndarray, theirs: np.ndarray, most_levels: int) -> np.ndarray:
    """Return ``(3, n)``: pairs that have a copy's hash in some turn of ours, and then that turn."""
    return _alike_when_turned(ours.tobytes(), _kept(theirs), most_levels)


@lru_cache(maxsize=32)
def _alike_when_turned(ours: bytes, theirs: bytes, most_levels: int) -> np.ndarray:
    left, right = _rows(ours, SIGNATURE_BYTES + _MIRRORED_BYTES), _rows(theirs)
    patterns, colours = map(np.concatenate, zip(*_turns(left), strict=True))
    patterns, others = np.ascontiguousarray(patterns), right[:, _PATTERN].copy()
    pairs = [np.empty((3, 0), int)]
    for rows, columns in _sharing_a_row(patterns, others):
        close = (
            np.unpackbits(patterns[rows] ^ others[columns], axis=1).sum(1, np.uint16) <= COPY_BITS
        )
        rows, columns = rows[close], columns[close]
        close = abs(colours[rows].astype(np.int16) - right[columns, _COLOURS]).max(1) <= most_levels
        rows, columns = rows[close], columns[close]
        first = first_partners(rows)
        turns, rows = np.divmod(rows[first], len(left))
        pairs.append(np.stack([rows, columns[first], turns]))
    return np.concatenate(pairs, 1)
