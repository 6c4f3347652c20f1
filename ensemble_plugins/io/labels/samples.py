"""Labelled images: a folder per class, or a list of paths and labels."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ensemble_plugins.io.images import file_identity, find_images, is_hidden, with_examples
from ensemble_plugins.io.labels.entries import Entry
from ensemble_plugins.io.labels.label_sets import MultiLabel, with_labels
from ensemble_plugins.io.labels.lists import read_list
from ensemble_plugins.io.labels.locating import locate_images
from ensemble_plugins.io.labels.reidentification import JUNK, identity_and_camera
from ensemble_plugins.io.labels.tables import Columns
from ensemble_plugins.io.spelling import merged_spellings, one_spelling, tidy
from ensemble_plugins.io.split_names import part_named, split_named

CLASS_FOLDERS = ("top", "leaf")


class Sample(NamedTuple):
    path: Path
    label: str
    query: bool = True
    """In a retrieval test, whether the image is searched for."""
    gallery: bool = True
    """In a retrieval test, whether the image can be found."""
    group: str = ""
    """The images of a group, such as the photos of one object, stay in one split."""
    camera: str = ""
    """In a retrieval test, a match from the query's own camera does not count."""
    labels: tuple[str, ...] | None = None
    """In multi-label data, the image's sorted labels. ``label`` then only describes them."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.label,) if self.labels is None else self.labels

    def with_labels(self, labels: Iterable[str]) -> "Sample":
        names = tuple(sorted(set(labels)))
        return self._replace(label=repr(list(names)), labels=names)


Parts = dict[str, list[Sample]]
"""The samples of ``train``, and of the ``val`` and ``test`` that the data has."""


@dataclass
class Reading:
    """How a source is read, and what it holds beside its labelled images."""

    classes: str | None = None
    columns: Columns = field(default_factory=dict)
    images: Path | None = None
    skipped: list[str] = field(default_factory=list)
    multi_label: MultiLabel = "never"
    known: Collection[str] = ()
    unlabelled: list[Sample] = field(default_factory=list)
    unscored: list[Sample] = field(default_factory=list)
    """The rows of ``val`` and ``test`` that have no label."""


def _label(text: str) -> str:
    # macOS stores an accented letter as two code points, other systems as one.
    return unicodedata.normalize("NFC", text.strip())


def class_names(samples: Iterable[Sample]) -> list[str]:
    return sorted({name for sample in samples for name in sample.names})


def read_labelled(source: Path, classes: str | None = None) -> list[Sample]:
    """Read a list or a folder per class, without looking for splits as ``read_parts`` does."""
    parts = spelled_alike(read_samples({"train": source}, Reading(classes)), [])
    return each_file_once([sample for part in parts.values() for sample in part], {}, [])


def read_samples(sources: Mapping[str, Path], reading: Reading) -> Parts:
    """Return a sample for every path, in the part of its source unless its row names another."""
    if reading.classes not in (None, *CLASS_FOLDERS):
        choices = ", ".join(CLASS_FOLDERS)
        raise ValueError(f"unknown --classes {reading.classes!r}: choose from {choices}")
    parts = _read_listed({part: path for part, path in sources.items() if path.is_file()}, reading)
    for part, source in sources.items():
        own = [] if source.is_file() else _read_folders(source, reading)
        parts[part] = parts.get(part, []) + own
        if not (any(parts.values()) if source.is_file() else own):
            raise ValueError(
                f"{source} holds no labelled images: "
                "give a folder of images per class, or a file that lists paths and labels"
                + "".join(f". Skipped {line}" for line in reading.skipped[:3])
            )
    samples = [sample for own in parts.values() for sample in own]
    if junk := [sample.path for sample in samples if sample.camera and tidy(sample.label) == JUNK]:
        reading.skipped.append(with_examples(f"junk, whose identity is {JUNK}", junk))
        parts = {name: [s for s in own if tidy(s.label) != JUNK] for name, own in parts.items()}
    if reading.multi_label is True or any(sample.labels is not None for sample in samples):
        parts = {name: [s.with_labels(s.names) for s in own] for name, own in parts.items()}
    return {name: own for name, own in parts.items() if own}


def _parts_by_place(entries: list[Entry], paths: list[Path], folder: Path) -> list[Entry]:
    """Give the rows the splits of the folders that their images lie in, where all do."""
    places = [path.parent.parts[len(folder.parts) :] for path in paths]
    named = {name: split_named(name) for name in {name for own in places for name in own}}
    parts = [next(filter(None, map(named.get, own)), "") for own in places]
    is_class = any(
        e.label in own and named[e.label] for e, own in zip(entries, places, strict=True)
    )
    if is_class or not {"train"} < set(parts) or "" in parts or any(e.part for e in entries):
        return entries
    return [entry._replace(part=part) for entry, part in zip(entries, parts, strict=True)]


def _read_listed(sources: Mapping[str, Path], reading: Reading) -> Parts:
    entries: list[Entry] = []
    paths: list[Path] = []
    for source in sources.values():
        has_several, folder = reading.multi_label is True, reading.images or source.parent
        own = read_list(source, reading.columns, reading.skipped, has_several=has_several)
        paths += (found := locate_images(own, folder))
        if len(sources) == 1 and "split" not in reading.columns:
            own = _parts_by_place(own, found, folder)
        entries += own
    entries = with_labels(entries, paths, reading.multi_label, reading.known, reading.skipped)
    parts: Parts = {}
    part_of = {source: part for part, source in sources.items()}
    for entry, path in zip(entries, paths, strict=True):
        label, group, camera = map(_label, (entry.label, entry.group, entry.camera))
        sample = Sample(path, label, group=group, camera=camera)
        if entry.labels is not None:
            sample = sample.with_labels(map(_label, entry.labels))
        part = entry.part or part_of[entry.row.path]
        if sample.label:
            parts.setdefault(part, []).append(sample)
        else:
            (reading.unlabelled if part == "train" else reading.unscored).append(sample)
    if unscored := [sample.path for sample in reading.unscored]:
        reading.skipped.append(with_examples("held-out images with no label", unscored))
    if any(entry.labels is not None for entry in entries):  # an image has a row for each label
        parts = {part: [*dict.fromkeys(own)] for part, own in parts.items()}
    return parts


def _some(names: Iterable[str]) -> str:
    first, second, *others = [*sorted(names), ""]
    return ", ".join(filter(None, [first, second, "..." * bool(others[1:])]))


def _read_folders(root: Path, reading: Reading) -> list[Sample]:
    depth, skipped = len(root.parts), reading.skipped
    folders = {path: path.parts[depth:-1] for path in find_images(root, skipped)}
    told = {path: facts for path in folders if (facts := identity_and_camera(path))}
    if 2 * len(told) <= len(folders):
        told = {}
    elif len({*folders.values()}) == 1:
        if odd := folders.keys() - told.keys():
            skipped.append(with_examples("images whose names give no identity and camera", odd))
        return [Sample(path, label, camera=camera) for path, (label, camera) in told.items()]
    cameras = {path: camera for path, (_, camera) in told.items()}
    if loose := [path for path, names in folders.items() if not names]:
        skipped.append(with_examples("images in no class's folder", loose))
    leaves = {names for names in folders.values() if names}
    tops = {names[0] for names in leaves}
    entries = (path for path in sorted(root.iterdir()) if not is_hidden(path.name))
    if empty := [path for path in entries if path.is_dir() and path.name not in tops]:
        skipped.append(with_examples("folders with no image to read", empty))
    if reading.classes is None and len(leaves) > len(tops):
        inner = any(part_named(names[-1]) for names in leaves if names[1:])
        raise ValueError(
            f"{root} has nested folders, which can be read in two ways. Pass --classes top for its "
            f"{len(tops):,} top folders ({_some(tops)}), or --classes leaf for the {len(leaves):,} "
            f"that hold images ({_some(map('/'.join, leaves))})"
            + ". If the inner folders are splits, put the classes inside them"
            * inner
        )
    kept = None if reading.classes == "leaf" else 1
    return [
        Sample(path, "/".join(map(_label, names[:kept])), camera=cameras.get(path, ""))
        for path, names in folders.items()
        if names
    ]


def spelled_alike(parts: Parts, unlabelled: list[Sample]) -> Parts:
    """Give each class, group and camera one name in all the parts, and in ``unlabelled``."""
    samples = [sample for part in parts.values() for sample in part]
    names = one_spelling({name: sample.path for sample in samples for name in sample.names})
    groups = merged_spellings({sample.group for sample in samples + unlabelled})
    cameras = merged_spellings({sample.camera for sample in samples})

    def renamed(sample: Sample) -> Sample:
        sample = sample._replace(group=groups[sample.group], camera=cameras[sample.camera])
        if sample.labels is None:
            return sample._replace(label=names[sample.label])
        return sample.with_labels(names[name] for name in sample.labels)

    unlabelled[:] = [sample._replace(group=groups[sample.group]) for sample in unlabelled]
    return {name: [*map(renamed, part)] for name, part in parts.items()}


def each_file_once(
    samples: list[Sample], seen: dict[object, Sample], skipped: list[str]
) -> list[Sample]:
    """Drop the samples whose file is in ``seen``, which gains the others."""
    repeated = set()
    for number, sample in sorted(enumerate(samples), key=lambda item: item[1].path.is_symlink()):
        identity = file_identity(sample.path)
        if identity not in seen:
            seen[identity] = sample
        elif (first := seen[identity]).label == sample.label:
            repeated.add(number)
        else:
            raise ValueError(
                f"{first.path} and {sample.path} are one file with two labels, "
                f"{first.label!r} and {sample.label!r}: remove one"
            )
    if repeated:
        paths = [samples[number].path for number in repeated]
        skipped.append(with_examples("further ways to an image that is already counted", paths))
    return [sample for number, sample in enumerate(samples) if number not in repeated]
