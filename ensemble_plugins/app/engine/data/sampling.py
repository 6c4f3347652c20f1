"""A bounded sample of labelled images."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np

_OF_ONE_CLASS = 8


def class_sample(labels: Iterable[Hashable], most: int) -> list[int]:
    """Return at most so many rows, with several of each class among them, and none labelled -1."""
    random, groups = np.random.default_rng(0), defaultdict(list)
    for row, label in enumerate(labels):
        groups[label].append(row)
    groups.pop(-1, None)
    classes, each = [*groups.values()], max(_OF_ONE_CLASS, most // len(groups))
    chosen = (random.permutation(classes[n])[:each] for n in random.permutation(len(classes)))
    return np.concatenate([*chosen])[:most].tolist()
