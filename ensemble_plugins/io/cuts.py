"""Cutting a test or validation split from images that come without one, stably as they grow."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ensemble_plugins.io.copies import near_copy_groups
from ensemble_plugins.io.inspection import inspect_images
from ensemble_plugins.io.remembered import remembered


def _draw(part: str, group: str) -> float:
    return int.from_bytes(hashlib.sha256(f"{part}/{group}".encode()).digest()[:8]) / 2**64


def content_groups(paths: Sequence[Path]) -> list[str]:
    """Name each image by its content. Near copies get one name."""
    files = b"".join([b"near copies 1", *(facts.digest for facts in inspect_images(paths))])
    groups = remembered(files, lambda: near_copy_groups(paths).tobytes())
    return [f"{number:016x}" for number in memoryview(groups).cast("Q")]


def held_out_groups(
    part: str, strata: Sequence[set[str]], share: float, least: tuple[int, int] = (1, 1)
) -> set[str]:
    """Return about ``share`` of the groups, each drawn by a hash of ``part`` and its own name.

    So a group's side does not depend on the others, with one exception: every stratum, such as a
    class, holds out ``least[0]`` groups and keeps ``least[1]``. Keeping comes first.
    """
    if not share:
        return set()
    draws = {group: _draw(part, group) for stratum in strata for group in stratum}
    held = {group for group, draw in draws.items() if draw < share}
    ranked = [sorted(stratum, key=draws.__getitem__) for stratum in strata]
    for groups in ranked:
        if len(held.intersection(groups)) < least[0]:
            held.update(groups[: least[0]])
    for groups in ranked:
        if len(set(groups) - held) < least[1]:
            held.difference_update(groups[-least[1] :])
    return held


def strata_of(labels: Sequence[str], groups: Sequence[str]) -> list[set[str]]:
    """Return the groups of each class, in the order of the classes' names."""
    strata = defaultdict(set)
    for label, group in zip(labels, groups, strict=True):
        strata[label].add(group)
    return [strata[label] for label in sorted(strata)]
