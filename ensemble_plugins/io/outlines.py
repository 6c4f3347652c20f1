"""Finding a picture again by its coarse outline: where it gets lighter, and where darker.

Unlike the hash, this survives any curve of brightness, and the noise of a JPEG in a smooth picture.
It is too coarse to tell copies from look-alikes, and is not kept in checkpoints.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

from ensemble_plugins.io.inspection import OUTLINE_SIDE, inspect_images
from ensemble_plugins.io.signatures import first_partners

# Correlations. Unrelated photos stay below 0.85.
_RELIT, _SAVED_AGAIN = 0.94, 0.98
_BLOCK = 256


def outlines_of(paths: Sequence[Path]) -> np.ndarray:
    """Return each picture's ranks of brightness, ``(images, side, side)``."""
    greys = np.frombuffer(b"".join(facts.outline for facts in inspect_images(paths)), np.uint8)
    ranks = rankdata(greys.reshape(-1, OUTLINE_SIDE**2), axis=1).astype(np.float32)
    return ranks.reshape(-1, OUTLINE_SIDE, OUTLINE_SIDE)


def _slopes(outlines: np.ndarray) -> np.ndarray:
    """Return unit vectors, without the overall slope that all pictures with a sky would share."""
    count = OUTLINE_SIDE * (OUTLINE_SIDE - 1)
    slopes = [np.diff(outlines, axis=axis).reshape(-1, count) for axis in (1, 2)]
    vectors = np.concatenate([each - each.mean(1, keepdims=True) for each in slopes], 1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-6)


def correlated(ours: np.ndarray, theirs: np.ndarray, least: float = _RELIT) -> np.ndarray:
    """Return the ``(2, n)`` pairs that have one outline."""
    pairs, others = [np.empty((2, 0), int)], _slopes(theirs).T
    for start in range(0, len(ours), _BLOCK):
        rows, columns = np.nonzero(_slopes(ours[start : start + _BLOCK]) @ others >= least)
        pairs.append(np.stack([rows + start, columns])[:, first_partners(rows)])
    return np.concatenate(pairs, 1)


def _turned(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    sides = ours, ours[:, ::-1]
    turns = [np.rot90(side, quarters, (1, 2)) for side in sides for quarters in range(4)]
    return np.concatenate([correlated(turn, theirs, _SAVED_AGAIN) for turn in turns[1:]], 1)


def augmented_pairs(outlines: np.ndarray) -> np.ndarray:
    """Return the pairs that are turns of one picture, if the images came augmented, or else none.

    They did if many look like another one turned, and few like another one upright.
    """
    step = len(outlines) // _BLOCK + 1
    sample = outlines[::step]
    turned, upright = (
        len(np.unique(rows[rows * step != columns]))
        for rows, columns in (_turned(sample, outlines), correlated(sample, outlines))
    )
    is_augmented = 4 * turned > len(sample) and turned > 4 * upright
    return _turned(outlines, outlines) if is_augmented else np.empty((2, 0), int)
