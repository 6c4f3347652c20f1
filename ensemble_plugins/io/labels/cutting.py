"""Cutting the splits that labelled images lack from their training part."""

import random
from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import compress
from pathlib import Path

from ensemble_plugins.io.cuts import content_groups, held_out_groups, strata_of
from ensemble_plugins.io.inspection import inspect_images
from ensemble_plugins.io.labels.samples import Parts, Sample, class_names

SPLITS = ("trainval", "train", "val", "test", "all", "all_but_val")
Halves = tuple[list[Sample], list[Sample]]
"""The samples that train, and those that are held out."""
Cut = Callable[[list[Sample]], Halves]


def _by_class(samples: list[Sample]) -> dict[str, list[Sample]]:
    by_class = defaultdict(list)
    for sample in sorted(samples):
        by_class[sample.label].append(sample)
    return by_class


def _halves(samples: list[Sample], is_held: list[bool]) -> Halves:
    return list(compress(samples, (not held for held in is_held))), list(compress(samples, is_held))


def _with_rare_labels(held: set[str], strata: list[set[str]]) -> set[str]:
    """Hold out a group for each label that lost its own to another, where no label is left bare."""
    for stratum in (stratum for stratum in strata if not stratum & held):
        for group in sorted(stratum):
            if all(len(other - held) > 1 for other in strata if group in other):
                held.add(group)
                break
    return held


def cut_images(samples: list[Sample], part: str, share: float) -> Halves:
    """Hold out about ``share`` of each class. A group, or a set of near copies, stays together."""
    if not share:
        return list(samples), []
    groups: dict[Path, str] = {}
    loose = [sample for sample in samples if not sample.group]
    inspect_images([sample.path for sample in loose])  # under one progress bar
    has_several = any(sample.labels is not None for sample in samples)
    for members in [sorted(loose)] if has_several else _by_class(loose).values():
        paths = [sample.path for sample in members]
        groups |= dict(zip(paths, content_groups(paths), strict=True))
    samples = [sample._replace(group=sample.group or groups[sample.path]) for sample in samples]
    pairs = [(name, sample.group) for sample in samples for name in sample.names or ("",)]
    strata = strata_of([name for name, _ in pairs], [group for _, group in pairs])
    held = held_out_groups(part, strata, share)
    if has_several:
        held = _with_rare_labels(held, strata)
    return _halves(samples, [sample.group in held for sample in samples])


def cut_classes(samples: list[Sample], part: str, share: float, least_kept: int) -> Halves:
    """Hold out about ``share`` of the classes, and two or more. Those of a group stay together."""
    linked = {label: {label} for label in class_names(samples)}
    first: dict[str, str] = {}
    for sample in (sample for sample in samples if sample.group):
        ours, theirs = linked[sample.label], linked[first.setdefault(sample.group, sample.label)]
        if ours is not theirs:
            theirs |= ours
            linked |= dict.fromkeys(ours, theirs)
    names = {label: min(labels) for label, labels in linked.items()}
    units = set(names.values())
    least = 2, max(min(2, len(units) - 1), min(least_kept, len(units) - 2), 1)
    held = held_out_groups(part, [units], share, least)
    return _halves(samples, [names[sample.label] in held for sample in samples])


def hold_out(samples: list[Sample], share: float) -> Halves:
    """Set aside exactly ``share`` of each class. Adding an image draws the whole class anew.

    Every class keeps an image, and one that has two or more gives up at least one, unless
    ``share`` is 0.
    """
    if not share:
        return list(samples), []
    held: set[Sample] = set()
    for label, group in _by_class(samples).items():
        count = min(len(group) - 1, max(1, round(share * len(group))))
        held.update(random.Random(label).sample(group, count))
    return _halves(samples, [sample in held for sample in samples])


def choose_split(parts: Parts, split: str, cut_test: Cut, cut_validation: Cut) -> list[Sample]:
    """Return one of ``SPLITS``. Those that ``parts`` lacks are cut from the training images."""
    if split.startswith("all"):
        spared = choose_split(parts, "val", cut_test, cut_validation) if split != "all" else []
        paths = {sample.path for sample in spared}
        return [sample for part in parts.values() for sample in part if sample.path not in paths]
    training, held_out = parts["train"], [parts[name] for name in ("test", "val") if name in parts]
    training, test = (training, held_out[0]) if held_out else cut_test(training)
    if split in ("trainval", "test"):
        return test if split == "test" else training
    train, val = (training, held_out[1]) if held_out[1:] else cut_validation(training)
    return val if split == "val" else train


def unlabelled_for(samples: list[Sample], parts: Parts, unlabelled: list[Sample]) -> list[Path]:
    """Return the unlabelled images, except those in a group that another split holds."""
    if not unlabelled:
        return []
    paths = {sample.path for sample in samples}
    others = {s.group for part in parts.values() for s in part if s.group and s.path not in paths}
    return [sample.path for sample in unlabelled if sample.group not in others]


def without(samples: list[Sample], paths: Collection[str]) -> list[Sample]:
    unwanted = set(map(Path, paths))
    return [sample for sample in samples if not unwanted or sample.path not in unwanted]
