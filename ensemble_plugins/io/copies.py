"""Finding the images that show the same picture, whatever their files are called.

A *copy* has the same bytes, or is the same picture saved again at another quality or size. A
*near copy* may also be slightly shifted or relit, as the frames of a burst are.
"""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ensemble_plugins.io.inspection import inspect_images

SIGNATURE_BYTES = 52
"""The start of the file's digest (8 bytes), its perceptual hash (32) and its colours (12)."""
# How many bits of the hash, and how many levels of any colour, may differ. Unrelated photos
# differ in about 128 bits, a photo and its JPEG in under 16, and one shifted by 3% in under 60.
_COPY, _NEAR = (16, 4), (64, 16)
# More files than this that all look the same are one scene before a fixed camera. What tells
# them apart, such as a small defect, is too fine for the hash.
_MOST_COPIES = 8
_BLOCK = 256


def signatures_of(paths: Sequence[Path]) -> np.ndarray:
    """Return a row of bytes for each image, from which the picture cannot be rebuilt."""
    rows = (facts.digest[:8] + facts.pattern + facts.colours for facts in inspect_images(paths))
    return np.frombuffer(b"".join(rows), np.uint8).reshape(-1, SIGNATURE_BYTES)


def file_ids(signatures: np.ndarray) -> np.ndarray:
    """Return a number for each image that only files with the same bytes share."""
    return signatures[:, :8].copy().view(">u8")[:, 0].astype(np.uint64)


@lru_cache(maxsize=32)
def _search(ours: bytes, theirs: bytes, limits: tuple[int, int]) -> np.ndarray:
    """Return the ``(2, n)`` pairs that look alike. Only images of similar brightness meet."""
    most_bits, most_levels = limits

    def by_brightness(data: bytes) -> tuple[np.ndarray, ...]:
        rows = np.frombuffer(data, np.uint8).reshape(-1, SIGNATURE_BYTES)
        brightness, shown = rows[:, 40:].mean(1), np.flatnonzero(rows[:, 8:40].any(1))
        order = shown[brightness[shown].argsort(kind="stable")]
        signs = 2 * np.unpackbits(rows[order, 8:40], axis=1).view(np.int8) - 1
        return order, brightness[order], signs, rows[order, 40:].astype(np.int16)

    (left, light, signs, colours), (right, *others) = by_brightness(ours), by_brightness(theirs)
    pairs = [np.empty((2, 0), int)]
    for start in range(0, len(left), _BLOCK):
        block = slice(start, start + _BLOCK)
        low = others[0].searchsorted(light[block][0] - most_levels)
        high = others[0].searchsorted(light[block][-1] + most_levels, "right")
        agreement = signs[block].astype(np.float32) @ others[1][low:high].T.astype(np.float32)
        rows, columns = np.nonzero(agreement >= signs.shape[1] - 2 * most_bits)
        rows, columns = rows + start, columns + low
        alike = abs(colours[rows] - others[2][columns]).max(1) <= most_levels
        rows, columns = rows[alike], columns[alike]
        # A few partners are enough to join a crowd, all of whose pairs would fill the memory.
        first = np.arange(len(rows)) - rows.searchsorted(rows) < 2 * _MOST_COPIES
        pairs.append(np.stack([left[rows[first]], right[columns[first]]]))
    return np.concatenate(pairs, 1)


def _linked(pairs: np.ndarray, count: int) -> np.ndarray:
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (count, count))
    return connected_components(graph, directed=False)[1]


def _is_crowd(groups: np.ndarray, ids: np.ndarray, most: float) -> np.ndarray:
    """Return whether each image's group has more than ``most`` different files."""
    distinct = np.unique(np.stack([groups.astype(np.uint64), ids]), axis=1)[0]
    return np.bincount(distinct.astype(int))[groups] > most


def copy_groups(signatures: np.ndarray, *, near: bool = False) -> np.ndarray:
    """Return a number for each image that its copies share: the lowest of their ``file_ids``.

    Near copies count if ``near`` is set, unless they chain over half of the images together.
    """
    ids, data = file_ids(signatures), signatures.tobytes()
    result = ids.copy()
    levels = [(_COPY, _MOST_COPIES)] + [(_NEAR, max(_MOST_COPIES, len(ids) / 2))] * near
    for limits, most in levels if len(ids) else ():
        groups = _linked(_search(data, data, limits), len(ids))
        lowest = np.full(len(ids), ids.max())
        np.minimum.at(lowest, groups, result)
        result = np.where(_is_crowd(groups, ids, most), result, lowest[groups])
    return result


def are_copies(signatures: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return whether each image is a copy of one of ``others``."""
    ours, theirs = file_ids(signatures), file_ids(others)
    found = np.isin(ours, theirs)
    left, right = _search(signatures.tobytes(), others.tobytes(), _COPY)
    if len(left):
        ids = np.concatenate([ours, theirs])
        groups = _linked(np.stack([left, right + len(ours)]), len(ids))
        found[left[~_is_crowd(groups, ids, _MOST_COPIES)[left]]] = True
    return found


def without_near_copies(paths: Sequence[Path], held_out: Sequence[Path]) -> list[Path]:
    """Return the images that are neither copies nor near copies of a held-out image.

    Where most of them pass for near copies, the pictures are alike by nature, and only copies go.
    """
    ours, theirs = signatures_of(paths), signatures_of(held_out)
    found = are_copies(ours, theirs)
    near = np.unique(_search(ours.tobytes(), theirs.tobytes(), _NEAR)[0])
    if (~found[near]).sum() <= max(_MOST_COPIES, (~found).sum() / 2):
        found[near] = True
    return [path for path, is_copy in zip(paths, found, strict=True) if not is_copy]
