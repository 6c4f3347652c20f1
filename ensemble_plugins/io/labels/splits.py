"""Telling a data set's training, validation and test parts from its classes."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ensemble_plugins.io.images import holds_images, is_hidden, is_image, with_examples
from ensemble_plugins.io.labels.label_sets import MultiLabel
from ensemble_plugins.io.labels.lists import has_labels
from ensemble_plugins.io.labels.reidentification import names_identities
from ensemble_plugins.io.labels.samples import (
    Parts,
    Reading,
    Sample,
    each_file_once,
    read_samples,
    spelled_alike,
)
from ensemble_plugins.io.labels.tables import Columns, parse_columns
from ensemble_plugins.io.rows import read_rows
from ensemble_plugins.io.split_names import PARTS, SIDES, split_named

_TABLES = (".csv", ".tsv", ".jsonl")


def _image_folders(folder: Path) -> list[Path]:
    entries = (path for path in sorted(folder.iterdir()) if not is_hidden(path.name))
    return [path for path in entries if path.is_dir() and holds_images(path)]


def _splits_among(paths: list[Path]) -> list[Path]:
    """Return those named after a split. A query is one only with something to search in."""
    parts = {path: split_named(path.name if path.is_dir() else path.stem) for path in paths}
    is_search = len({*parts.values()} & {"test", *SIDES}) > 1
    return [path for path, part in parts.items() if part in PARTS or (part and is_search)]


def _by_part(paths: list[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in paths:
        part = split_named(path.stem) or ""
        if found.setdefault(part, path) != path:
            raise ValueError(f"{found[part]} and {path} are both the {part} split: keep one")
    return found


def _unpacked(folder: Path) -> Path:
    """An archive is often unpacked into a folder of its own name: ``train/train/cats``."""
    inner = folder / folder.name
    return inner if _image_folders(folder) == [inner] else folder


def _listings(root: Path, reading: Reading) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the tables and the ``.txt`` lists that are named after a part and have labels."""
    files = [path for path in sorted(root.iterdir()) if path.suffix.lower() in (*_TABLES, ".txt")]
    files = _splits_among([path for path in files if path.is_file()])
    # Beside a training table with a label column, 0/1 columns are facts of another kind.
    training = [path for path in files if split_named(path.stem) == "train"]
    plainly = any(has_labels(path, reading.columns, plainly=True) for path in training)
    labelled = [path for path in files if has_labels(path, reading.columns, plainly=plainly)]
    tables = _by_part([path for path in labelled if path.suffix.lower() in _TABLES])
    lists = _by_part([path for path in labelled if path.suffix.lower() == ".txt"])
    for path in (path for path in files if path not in labelled):
        part = split_named(path.stem) or ""
        is_needed = path.suffix.lower() in _TABLES and part not in tables
        if is_needed and not _only_names_images(path, tables.get("train")):
            tables[part] = path  # whose reader will say what it lacks
        else:
            reading.skipped.append(f"{path}, which has no labels")
    return tables, lists


def _only_names_images(path: Path, training: Path | None) -> bool:
    """Whether a table is the training table without its labels, as a competition's test.csv is."""
    ours, theirs = (
        {cell for row in read_rows(table)[:1] for cell in re.split("[,;\t|]", row.text)}
        for table in (path, training or path)
    )
    return len(ours) < 2 or ours < theirs


def _tables_in(folder: Path, reading: Reading, *, plainly: bool = False) -> list[Path]:
    files = [path for path in sorted(folder.iterdir()) if path.suffix.lower() in _TABLES]
    files = [path for path in files if not is_hidden(path.name) and path.is_file()]
    return [  # to Hugging Face, its table of metadata overrules the folders
        path
        for path in files
        if has_labels(path, reading.columns, plainly=plainly and path.stem != "metadata")
    ]


def _labels_itself(folder: Path, reading: Reading) -> bool:
    return bool(_image_folders(folder) or names_identities(folder) or _tables_in(folder, reading))


def _find_parts(root: Path, reading: Reading) -> dict[str, Path]:
    """Return the folder or list of each part, or nothing if the folders of ``root`` are classes."""
    folders, skipped = _image_folders(root), reading.skipped
    named = _splits_among(folders)
    others = [path for path in folders if path not in named]
    tables, lists = _listings(root, reading)
    nested = _by_part([path for path in map(_unpacked, named) if _labels_itself(path, reading)])
    found = lists | nested | tables

    if "train" not in found:
        if [path.name for path in folders] == ["data"] and not _tables_in(root, reading):
            return _find_parts(folders[0], reading)  # as on the Hugging Face Hub
        if named and not others and not _tables_in(root, reading):
            names = " and ".join(path.name for path in named)
            for table in (path for folder in named for path in folder.glob("metadata.*")):
                raise ValueError(
                    f"{table} has no column of labels under a usual header: "
                    "name it with --columns label=HEADER"
                )
            raise ValueError(
                f"{root} holds {names}, but no labelled training images: "
                "put a folder per class in train, or give the table of their labels as --data"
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
        if in_folders and split_named(path.name) not in found:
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
    return {
        part: _table_or_folders(path, reading) if path.is_dir() else path
        for part, path in found.items()
    }


def _table_or_folders(root: Path, reading: Reading) -> Path:
    """Return what labels a split, or a folder with none. A table in it must not be passed over."""
    folders = _image_folders(root)
    is_described = reading.images or any(reading.columns.values())
    may_be_classes = len(folders) > 1 and len(_splits_among(folders)) < len(folders)
    tables = _tables_in(root, reading, plainly=may_be_classes and not is_described)
    if len(tables) == 1 and (is_described or not may_be_classes) and not reading.classes:
        return tables[0]
    for table in tables if not reading.classes else ():
        with suppress(FileNotFoundError):  # it is about other images
            trial = replace(reading, skipped=[], unlabelled=[])
            parts = read_samples({"train": table}, trial)
            rows = parts.get("train", ())
            if len(parts) > 1 or any(s.group or s.label not in s.path.parts for s in rows):
                is_split = split_named(root.name) and len(tables) == 1  # --data would lose the rest
                way = "--columns label=HEADER" if is_split else f"--data {table}"
                raise ValueError(
                    f"{root} could be labelled by its folders or by {table.name}, which says more "
                    f"or disagrees: pass {way} for the table, or --classes top"
                )
    return root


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


def _with_sides(read: Parts, root: Path) -> list[Sample]:
    """Return the test images, with the queries and the gallery. ``test`` stands in for either."""
    test = read["test"]
    if not any(read[side] for side in SIDES):
        return test
    queries, gallery = (read[side] + test * all(map(read.get, SIDES)) or test for side in SIDES)
    if not (queries and gallery):
        has, lacks = SIDES if queries else reversed(SIDES)
        raise ValueError(f"{root} has a {has} split, but no labelled images in a {lacks}: add some")
    asked, held = ({sample.path for sample in side} for side in (queries, gallery))
    return [
        sample._replace(query=sample.path in asked, gallery=sample.path in held)
        for sample in dict.fromkeys(queries + gallery)
    ]


def _refuse_shared_groups(parts: Parts, root: Path) -> None:
    first: dict[str, str] = {}
    for part, samples in parts.items():
        for group in sorted({sample.group for sample in samples} - {""}):
            if first.setdefault(group, part) != part:
                raise ValueError(
                    f"the group {group!r} of {root} is in both {first[group]} and {part}: move it "
                    "into one split, or pass --columns group= if its images may be apart"
                )


def read_parts(
    root: Path,
    classes: str | None = None,
    skipped: list[str] | None = None,
    *,
    columns: str | Columns | None = None,
    images: str | Path | None = None,
    unlabelled: list[Sample] | None = None,
    multi_label: MultiLabel = "never",
    known: Collection[str] = (),
) -> Parts:
    """Read ``train``, and the ``val`` and ``test`` that ``root`` has as folders, lists or rows.

    A source without splits is all ``train``. A file that is in several parts counts only in the
    last of them. A ``query`` and a ``gallery`` are the two sides of ``test``.

    Args:
        root: a folder per class, a list, or a folder of splits.
        classes: in nested folders a class is a ``"top"`` folder, or a ``"leaf"``: any folder that
            holds images, named by its path.
        skipped: gains a line for all that is left out.
        columns: the headers of a table's columns, where they are not the usual ones.
        images: the folder of a table's images, if they are not beside it.
        unlabelled: gains the rows with an empty label, in training or in a held-out group.
        multi_label: whether an image may have several labels, or None to tell from the rows.
        known: names that hold a separator, but are one label.
    """
    skipped = [] if skipped is None else skipped
    folder = Path(images) if images else None
    reading = Reading(classes, parse_columns(columns), folder, skipped, multi_label, known)
    found = {"train": root}
    if root.is_dir():
        found = _find_parts(root, reading) or {"train": _table_or_folders(root, reading)}
    if (images or any(reading.columns.values())) and not any(map(Path.is_file, found.values())):
        raise ValueError(f"--columns and --images are for a table: give it as --data, not {root}")
    read: Parts = {part: [] for part in (*PARTS, *SIDES)}
    read |= read_samples({part: found[part] for part in read if part in found}, reading)
    for part, source in found.items():
        if classes == "leaf" and part != "train" and source.is_dir():
            read[part] = _named_as_in(read["train"], read[part])
    if not read["train"]:
        raise ValueError(f"no labelled row of {root} is in the split train: add some")
    spare = reading.unlabelled + reading.unscored
    read, seen = spelled_alike(read, spare), dict[object, Sample]()
    read["test"] = _with_sides(read, root)
    parts = {part: each_file_once(read[part], seen, skipped) for part in reversed(PARTS)}
    if not parts["train"]:
        raise ValueError(f"every image of {found['train']} is also held out: separate the splits")
    parts = {part: parts[part] for part in PARTS if parts[part]}
    _refuse_shared_groups(parts, root)
    labelled = {sample.path for samples in read.values() for sample in samples}
    held = {sample.group for part in parts.keys() - {"train"} for sample in parts[part]} - {""}
    spare = [s for row, s in enumerate(spare) if row < len(reading.unlabelled) or s.group in held]
    spare = [sample for sample in dict.fromkeys(spare) if sample.path not in labelled]
    if unlabelled is not None:
        unlabelled += spare
    elif spare:
        skipped.append(with_examples("rows with no label", [sample.path for sample in spare]))
    return parts
