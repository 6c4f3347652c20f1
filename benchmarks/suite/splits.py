"""The suite's fixed splits of public data sets, written as small copies beside the runs.

The training sets are small, so that the suite fits on a CPU. What that leaves over goes to
validation, since a hundred images cannot tell two recipes apart.
"""

import csv
import json
import random
import shutil
from collections.abc import Callable
from itertools import groupby
from pathlib import Path

from PIL import ImageOps

from ensemble_plugins.io.atomic import staged
from ensemble_plugins.io.images import read_image
from ensemble_plugins.io.labels.cutting import cut_images, hold_out
from ensemble_plugins.io.labels.samples import Sample, class_names, read_labelled
from ensemble_plugins.io.labels.splits import read_parts

Parts = dict[str, list[Sample]]
LABELLED, UNLABELLED, MARKET = "labelled", "unlabelled", "market"


def _three_parts(samples: list[Sample], test_share: float, val_share: float) -> Parts:
    training, test = hold_out(samples, test_share)
    train, val = hold_out(training, val_share)
    return {"train": train, "val": val, "test": test}


def _birds(root: Path) -> Parts:
    samples = read_labelled(root)
    kept = set(class_names(samples)[:100])
    return _three_parts([sample for sample in samples if sample.label in kept], 1 / 3, 0.4)


def _few_birds(root: Path) -> Parts:
    """The same test. Of the other images, 35% train and 12% validate, and the rest lose labels."""
    parts = _birds(root)
    rest, train = hold_out(parts["train"] + parts["val"], 0.35)
    unlabelled, val = hold_out(rest, 0.19)
    return {"train": train, "val": val, "test": parts["test"], UNLABELLED: unlabelled}


def _groceries(root: Path) -> Parts:
    parts = {
        name: [Sample(path, path.parent.name) for path in sorted((root / name).rglob("*.jpg"))]
        for name in ("train", "val", "test")
    }
    train, unlabelled = hold_out(parts["train"], 0.6)
    return parts | {"train": train, UNLABELLED: unlabelled}


def _packages(root: Path) -> Parts:
    """The groceries' 31 classes of packaged goods, with 12 training images each."""
    parts = {
        name: [Sample(p, p.parent.name) for p in sorted((root / name / "Packages").rglob("*.jpg"))]
        for name in ("train", "val", "test")
    }
    classes = groupby(parts["train"], lambda sample: sample.label)
    return parts | {"train": [s for _, own in classes for s in random.Random(0).sample([*own], 12)]}


def _aerial(root: Path) -> Parts:
    return _three_parts(read_labelled(root), 0.6, 0.5)


def _by_class(samples: list[Sample], train: int, val: int) -> Parts:
    """The first ``train`` classes train, the next ``val`` validate, and the rest test."""
    names = class_names(samples)
    parts = {
        "train": names[:train],
        "val": names[train : train + val],
        "test": names[train + val :],
    }
    return {part: [s for s in samples if s.label in own] for part, own in parts.items()}


def _unseen_birds(root: Path) -> Parts:
    return _by_class(read_labelled(root), 60, 40)


def _unseen_groceries(root: Path) -> Parts:
    paths = sorted(path for name in ("train", "test") for path in (root / name).rglob("*.jpg"))
    # A third of them: among all, nearly every photo has a near copy, and Recall@1 saturates.
    return _by_class([Sample(path, path.parent.name) for path in paths[::3]], 30, 20)


def _with_catalogue(split: Callable[[Path], Parts]) -> Callable[[Path], Parts]:
    """Half of each test class becomes an unlabelled catalogue. The other half is searched."""

    def divided(root: Path) -> Parts:
        parts = split(root)
        return parts | dict(zip(("test", UNLABELLED), hold_out(parts["test"], 0.5), strict=True))

    return divided


def _omniglot(root: Path) -> Parts:
    def characters(name: str, step: int) -> list[Sample]:
        folders = sorted((root / name).glob("*/*/"))[::step]
        return [
            Sample(p, f"{f.parent.name} {f.name}") for f in folders for p in sorted(f.iterdir())
        ]

    return _by_class(characters("images_background", 6), 90, 71) | {
        "test": characters("images_evaluation", 5)
    }


def _two_classes(root: Path) -> Parts:
    """CIFAR-10's cats and dogs, the pair that is hardest to tell apart."""

    def images(name: str, part: slice) -> list[Sample]:
        folders = (root / name / label for label in ("cat", "dog"))
        return [Sample(p, f.name) for f in folders for p in sorted(f.iterdir())[part]]

    train, val = (images("train", part) for part in (slice(200), slice(200, 1000)))
    return {"train": train, "val": val, "test": images("test", slice(500))}


def _write_market(root: Path, folder: Path) -> None:
    """Copy 8 photos each of 250 training identities, and all of the first 250 test identities."""
    for name in ("bounding_box_train", "query", "bounding_box_test"):
        people = groupby(sorted((root / name).glob("[0-9]*.jpg")), lambda path: path.name[:4])
        (folder / name).mkdir(parents=True)
        for photos in [[*own] for identity, own in people if identity != "0000"][:250]:
            if name == "bounding_box_train":
                photos = random.Random(0).sample(photos, min(8, len(photos)))
            for path in photos:
                shutil.copyfile(path, folder / name / path.name)


def _posters(root: Path) -> Parts:
    """About 1,500 posters train, 500 validate and 2,000 test. "N/A" is no genre."""
    posters = read_parts(root / "train.csv", multi_label=True)["train"]
    posters = [s._replace(labels=tuple(g for g in s.labels or () if g != "N/A")) for s in posters]
    rest, test = cut_images(random.Random(0).sample(posters, 4000), "test", 0.5)
    train, val = cut_images(rest, "val", 0.25)
    return {"train": train, "val": val, "test": test}


SPLITS: dict[str, Callable[[Path], Parts]] = {
    "birds": _birds,
    "groceries": _groceries,
    "aerial": _aerial,
    "unseen_birds": _unseen_birds,
    "unseen_groceries": _unseen_groceries,
    "omniglot": _omniglot,
    "few_birds": _few_birds,
    "packages": _packages,
    "pets": _two_classes,
    "posters": _posters,
    "catalogue_birds": _with_catalogue(_unseen_birds),
    "catalogue_groceries": _with_catalogue(_unseen_groceries),
}


def write_splits(name: str, root: Path, folder: Path, side: int) -> None:
    """Write the data set at ``root`` as ``train/``, ``val/`` and ``test/``, once.

    They go into ``folder/labelled``, and any unlabelled images into ``folder/unlabelled``.
    Images with several labels get a table for each part, in place of a folder for each class.
    """
    if folder.exists():
        return
    with staged(folder) as scratch:
        if name == MARKET:  # whose files' names hold their cameras
            return _write_market(root, scratch / LABELLED)
        for part, samples in SPLITS[name](root).items():
            rows = []
            for sample in samples:
                path, label = sample.path, sample.label if sample.labels is None else ""
                place = scratch / (part if part == UNLABELLED else f"{LABELLED}/{part}/{label}")
                place.mkdir(parents=True, exist_ok=True)
                image = ImageOps.cover(read_image(path), (side, side))
                target = place / f"{path.stem}.ppm"
                while target.exists():  # the groceries' own splits repeat their files' names
                    target = target.with_stem(f"{target.stem}_")
                image.save(target)
                rows += [] if label else [(f"{part}/{target.name}", json.dumps(sample.labels))]
            if rows:
                with (scratch / LABELLED / f"{part}.csv").open("w", encoding="utf-8") as file:
                    csv.writer(file, lineterminator="\n").writerows([("path", "labels"), *rows])
