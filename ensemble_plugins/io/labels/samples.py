"""Images with one label each: a folder per class, or a list of paths and labels."""

import random
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ensemble_plugins.io.images import file_identity, find_images, is_hidden, such_as
from ensemble_plugins.io.labels.lists import read_list

CLASS_FOLDERS = ("top", "leaf")


class Sample(NamedTuple):
    path: Path
    label: str
    query: bool = True
    """In a retrieval test, whether the image is searched for."""
    gallery: bool = True
    """In a retrieval test, whether the image can be found."""


def _label(text: str) -> str:
    # macOS stores an accented letter as two code points, other systems as one.
    return unicodedata.normalize("NFC", text.strip())


def class_names(samples: Iterable[Sample]) -> list[str]:
    return sorted({sample.label for sample in samples})


def read_labelled(
    source: Path, classes: str = "top", skipped: list[str] | None = None
) -> list[Sample]:
    """Read a list or a folder per class, without looking for splits as ``read_parts`` does.

    In nested folders a class is a ``"top"`` folder, or a ``"leaf"``: any folder that holds
    images, named by its path below ``source``. ``skipped`` gains a line for all that is left out.
    """
    skipped = [] if skipped is None else skipped
    return each_file_once(read_samples(source, classes, skipped, warn=True), {}, skipped)


def read_samples(source: Path, classes: str, skipped: list[str], *, warn: bool) -> list[Sample]:
    """Return a sample for every path, even where two lead to one file."""
    if classes not in CLASS_FOLDERS:
        raise ValueError(f"unknown --classes {classes!r}: choose from {', '.join(CLASS_FOLDERS)}")
    if source.is_file():
        samples = [Sample(path, _label(text)) for path, text in read_list(source, skipped).items()]
    else:
        samples = _read_folders(source, classes, skipped, warn)
    if not samples:
        raise ValueError(
            f"{source} holds no labelled images: "
            "give a folder of images per class, or a file that lists paths and labels"
            + "".join(f". Skipped {line}" for line in skipped[:3])
        )
    return samples


def _read_folders(root: Path, classes: str, skipped: list[str], warn: bool) -> list[Sample]:
    depth = len(root.parts)
    folders = {path: path.parts[depth:-1] for path in find_images(root, skipped)}
    if loose := [path for path, names in folders.items() if not names]:
        skipped.append(such_as("images in no class's folder", loose))
    leaves = {names for names in folders.values() if names}
    tops = {names[0] for names in leaves}
    entries = (path for path in sorted(root.iterdir()) if not is_hidden(path.name))
    if empty := [path for path in entries if path.is_dir() and path.name not in tops]:
        skipped.append(such_as("folders with no image to read", empty))
    if warn and classes == "top" and len(leaves) > len(tops):
        warnings.warn(
            f"{root} has nested folders, and its {len(tops):,} top folders are read as the "
            f"classes. Pass --classes leaf if the {len(leaves):,} folders that hold images are",
            stacklevel=1,
        )
    kept = 1 if classes == "top" else None
    return [
        Sample(path, "/".join(map(_label, names[:kept])))
        for path, names in folders.items()
        if names
    ]


def each_file_once(
    samples: list[Sample], seen: dict[object, Sample], skipped: list[str]
) -> list[Sample]:
    """Drop the samples whose file is in ``seen``, which gains the others."""
    repeated = set()
    for sample in sorted(samples, key=lambda sample: sample.path.is_symlink()):
        identity = file_identity(sample.path)
        if identity not in seen:
            seen[identity] = sample
        elif (first := seen[identity]).label == sample.label:
            repeated.add(sample.path)
        else:
            raise ValueError(
                f"{first.path} and {sample.path} are one file with two labels, "
                f"{first.label!r} and {sample.label!r}: remove one"
            )
    if repeated:
        skipped.append(such_as("further ways to an image that is already counted", repeated))
    return [sample for sample in samples if sample.path not in repeated]


def hold_out(samples: list[Sample], share: float) -> tuple[list[Sample], list[Sample]]:
    """Set aside ``share`` of each class, the same images every time.

    Every class keeps an image, and one that has two or more gives up at least one, unless
    ``share`` is 0.
    """
    if not share:
        return list(samples), []
    by_class = defaultdict(list)
    for sample in sorted(samples):
        by_class[sample.label].append(sample)
    held: set[Sample] = set()
    for label, group in by_class.items():
        count = min(len(group) - 1, max(1, round(share * len(group))))
        held.update(random.Random(label).sample(group, count))
    return [s for s in samples if s not in held], [s for s in samples if s in held]
