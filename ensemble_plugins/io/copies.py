"""Finding the images that show the same picture, whatever their files are called.

A *copy* has the same bytes, or is the same picture saved again at another quality or size. Within
one class it may also be mirrored or quarter-turned: a 6 is no copy of a 9. A *near copy* may also
be relit or slightly shifted, as the frames of a burst are.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ensemble_plugins.io.outlines import augmented_pairs, correlated, outlines_of
from ensemble_plugins.io.signatures import (
    COPY_BITS,
    alike,
    alike_when_turned,
    file_ids,
    may_share_class,
    signatures_of,
)

# How many bits of the hash, and how many levels of any colour, may differ. Unrelated photos
# differ in about 128 bits, a photo and its JPEG in under 16, and one shifted by 3% in under 60.
_COPY, _NEAR = (COPY_BITS, 4), (64, 16)
# More files than this that all look the same are one scene before a fixed camera. What tells
# them apart, such as a small defect, is too fine for the hash.
_MOST_COPIES = 8


def _linked(pairs: np.ndarray, count: int) -> np.ndarray:
    graph = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (count, count))
    return connected_components(graph, directed=False)[1]


def _is_crowd(groups: np.ndarray, ids: np.ndarray, most: float) -> np.ndarray:
    """Return whether each image's group has more than ``most`` different files."""
    distinct = np.unique(np.stack([groups.astype(np.uint64), ids]), axis=1)[0]
    return np.bincount(distinct.astype(int))[groups] > most


def _outside_crowds(pairs: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    if not pairs.size:
        return pairs
    ids = np.concatenate([file_ids(ours), file_ids(theirs)])
    groups = _linked(pairs + np.array([[0], [len(ours)]]), len(ids))
    return pairs[:, ~_is_crowd(groups, ids, _MOST_COPIES)[pairs[0]]]


def _turned_copies(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    found = alike_when_turned(ours, theirs, _COPY[1])
    turns = [_outside_crowds(found[:2, found[2] == turn], ours, theirs) for turn in range(1, 8)]
    pairs = np.concatenate(turns, 1)
    return pairs[:, may_share_class(ours[pairs[0]], theirs[pairs[1]])]


def _shifted(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    return alike(ours, theirs, _NEAR)


def _relit(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Return the pairs that have one pattern in some turn, whatever their colours."""
    return alike_when_turned(ours, theirs, 255)[:2]


def _merged_groups(
    names: np.ndarray, pairs: np.ndarray, ids: np.ndarray, most: float
) -> np.ndarray:
    """Give linked groups their lowest name, unless together they have over ``most`` files."""
    if (names[pairs[0]] == names[pairs[1]]).all():
        return names
    _, first, group = np.unique(names, return_index=True, return_inverse=True)
    links = np.concatenate([pairs, np.stack([np.arange(len(names)), first[group]])], 1)
    groups, lowest = _linked(links, len(names)), np.full(len(names), names.max())
    np.minimum.at(lowest, groups, names)
    return np.where(_is_crowd(groups, ids, most), names, lowest[groups])


def copy_groups(signatures: np.ndarray, *, near: bool = False) -> np.ndarray:
    """Return a number for each image that its copies share: the lowest of their ``file_ids``.

    Near copies count if ``near`` is set, unless they chain over half of the images together.
    """
    ids, half = file_ids(signatures), max(_MOST_COPIES, len(signatures) / 2)
    names = _merged_groups(ids, alike(signatures, signatures, _COPY), ids, _MOST_COPIES)
    if near:
        names = _merged_groups(names, _shifted(signatures, signatures), ids, half)
    relit = _relit(signatures, signatures)
    if (relit[0] != relit[1]).any():  # or else none is a turned copy either
        names = _merged_groups(names, _turned_copies(signatures, signatures), ids, len(ids))
    return _merged_groups(names, relit, ids, half) if near else names


def near_copy_groups(paths: Sequence[Path]) -> np.ndarray:
    """Return ``copy_groups`` of near copies, with the turned copies that the hash misses."""
    signatures, turned = signatures_of(paths), augmented_pairs(outlines_of(paths))
    half = max(_MOST_COPIES, len(paths) / 2)
    return _merged_groups(copy_groups(signatures, near=True), turned, file_ids(signatures), half)


def are_copies(signatures: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return whether each image is a copy of one of ``others``, which may be stored signatures."""
    found = np.isin(file_ids(signatures), file_ids(others))
    found[_outside_crowds(alike(signatures, others, _COPY), signatures, others)[0]] = True
    found[_turned_copies(signatures, others)[0]] = True
    return found


def without_near_copies(paths: Sequence[Path], held_out: Sequence[Path]) -> list[Path]:
    """Return the images that are neither copies nor near copies of a held-out image.

    Where over half of the held-out images chain together, those pictures are alike by nature, and
    only their copies go.
    """
    ours, theirs = signatures_of(paths), signatures_of(held_out)
    found, ids = are_copies(ours, theirs), file_ids(theirs)
    searches: list[tuple[Callable[..., np.ndarray], np.ndarray, np.ndarray]] = [
        (_shifted, ours, theirs),
        (_relit, ours, theirs),
        (correlated, outlines_of(paths), outlines_of(held_out)),
    ]
    for search, given, held in searches:
        if (pairs := search(given, held)).size:
            groups = _linked(search(held, held), len(ids))
            is_crowd = _is_crowd(groups, ids, max(_MOST_COPIES, len(ids) / 2))
            found[pairs[0, ~is_crowd[pairs[1]]]] = True
    return [path for path, is_copy in zip(paths, found, strict=True) if not is_copy]
