"""Telling a data set's training, validation and test parts from its classes."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from ensemble_plugins.io.images import holds_images, is_hidden, is_image
from ensemble_plugins.io.labels.lists import is_list
from ensemble_plugins.io.labels.samples import Sample, each_file_once, read_labelled, read_samples

Cut = Callable[[list[Sample]], tuple[list[Sample], list[Sample]]]
"""Divides samples into those that train and those that are held out."""
_PART_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def _image_folders(folder: Path) -> list[Path]:
    entries = (path for path in sorted(folder.iterdir()) if not is_hidden(path.name))
    return [path for path in entries if path.is_dir() and holds_images(path)]


def _by_part(paths: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        part = _PART_OF[path.stem.lower()]
        if found.setdefault(part, path) != path:
            raise ValueError(f"{found[part]} and {path} are both the {part} split: keep one")
    return found


def _find_parts(root: Path, skipped: list[str]) -> dict[str, Path]:
    """Return the folder or list of each part, or nothing if the folders of ``root`` are classes."""
    folders = _image_folders(root)
    named = [path for path in folders if path.name.lower() in _PART_OF]
    others = [path for path in folders if path not in named]
    files = [p for p in sorted(root.iterdir()) if p.is_file() and p.stem.lower() in _PART_OF]
    tables = _by_part([path for path in files if path.suffix.lower() in (".csv", ".tsv")])
    lists = _by_part([path for path in files if path.suffix.lower() == ".txt" and is_list(path)])
    nested = _by_part([path for path in named if _image_folders(path)])
    found = lists | nested | tables

    if "train" not in found:
        if named and not others:
            names = " and ".join(path.name for path in named)
            raise ValueError(
                f"{root} holds {names}, but no labelled training images: "
                "put a folder per class in train, or list the labels in train.csv"
            )
        for path in nested.values():
            if {inner.name for inner in _image_folders(path)} & {other.name for other in others}:
                raise ValueError(
                    f"{path} could be a class or a split, since it holds the classes that lie "
                    f"beside it: move those into {root / 'train'}"
                )
        skipped += [
            f"{path}, since there is no training split" for path in (lists | tables).values()
        ]
        return {}
    in_folders = found["train"].is_dir()
    if in_folders and others and len(found) == 1:
        raise ValueError(
            f"{found['train']} could be the training split, or a class like {others[0].name} "
            f"beside it: pass --data {found['train']}, or give the class another name"
        )
    for path in named:
        if in_folders and _PART_OF[path.name.lower()] not in found:
            raise ValueError(
                f"the images in {path} have no labels: "
                "sort them into a folder per class, or move the folder away"
            )
    for part, path in lists.items():
        if found[part] != path:
            skipped.append(f"{path}, since {found[part].name} gives the {part} split")
    if in_folders:
        strays = others + [path for path in sorted(root.iterdir()) if is_image(path)][:1]
        skipped += [f"{path}, which is in no split" for path in strays]
    return found


def _same_leaf(one: str, other: str) -> bool:
    """Whether two paths end in one name, and differ only in levels that one of them lacks."""
    short, long = sorted((one.split("/"), other.split("/")), key=len)
    levels = iter(long)
    return short[-1] == long[-1] and all(name in levels for name in short)


def _named_as_in(training: list[Sample], samples: list[Sample]) -> list[Sample]:
    """Give a leaf that lies at another depth than in the training split the name it has there."""
    theirs, ours = ({sample.label for sample in part} for part in (training, samples))
    unmatched = defaultdict(list)
    for label in theirs - ours:
        unmatched[label.rpartition("/")[2]].append(label)
    names = {}
    for label in sorted(ours - theirs):
        alike = [each for each in unmatched[label.rpartition("/")[2]] if _same_leaf(label, each)]
        if len(alike) == 1:
            names[label] = alike[0]
            warnings.warn(f"the folder {label} is read as the class {alike[0]}", stacklevel=1)
    return [sample._replace(label=names.get(sample.label, sample.label)) for sample in samples]


def read_parts(
    root: Path, classes: str = "top", skipped: list[str] | None = None
) -> dict[str, list[Sample]]:
    """Read ``train``, and the ``val`` and ``test`` that ``root`` has as folders or lists.

    A source without splits is all ``train``. A file that is in several parts counts only in the
    last of them, so that nothing is scored on an image that it trained on. ``skipped`` gains a
    line for all that is left out.
    """
    skipped = [] if skipped is None else skipped
    found = _find_parts(root, skipped) if root.is_dir() else {}
    if not found:
        return {"train": read_labelled(root, classes, skipped)}
    read = {
        part: read_samples(source, classes, skipped, warn=part == "train")
        for part, source in found.items()
    }
    parts = {}
    seen: dict[object, Sample] = {}
    for part in ("test", "val", "train"):
        if part in found:
            by_leaf = classes == "leaf" and found[part].is_dir()
            samples = _named_as_in(read["train"], read[part]) if by_leaf else read[part]
            parts[part] = each_file_once(samples, seen, skipped)
    if not parts["train"]:
        raise ValueError(f"every image of {found['train']} is also held out: separate the splits")
    return {part: samples for part, samples in reversed(parts.items()) if samples}


def complete_splits(
    parts: dict[str, list[Sample]], cut_test: Cut, cut_validation: Cut
) -> dict[str, list[Sample]]:
    """Return every split, with those that ``parts`` lacks cut from the training images."""
    everything = [sample for samples in parts.values() for sample in samples]
    training, held_out = parts["train"], [parts[name] for name in ("test", "val") if name in parts]
    training, test = (training, held_out[0]) if held_out else cut_test(training)
    train, val = (training, held_out[1]) if held_out[1:] else cut_validation(training)
    return {"trainval": training, "train": train, "val": val, "test": test, "all": everything}
