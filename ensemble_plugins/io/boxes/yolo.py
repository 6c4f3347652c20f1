"""A folder of YOLO's text labels and their images, as labelling tools save them."""

import os
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any

from ensemble_plugins.io.boxes.records import (
    PARTS,
    BoxFolder,
    BoxImage,
    LabelledBox,
    Partners,
    list_files,
    part_of,
)
from ensemble_plugins.io.images import image_size, is_image, such_as
from ensemble_plugins.io.rows import Row, read_rows, read_text

YAML = (".yaml", ".yml")
MAX_YAML_BYTES = 1 << 20
_CLASS_FILES = ("classes.txt", "_darknet.labels", "labels.txt")
_MOST_UNNAMED = 10_000
_SLACK = 0.05  # by which tools let a box pass the photo's edge
_ROW = "a class number, then a box's centre x, centre y, width and height, or a polygon's points"


def _description(root: Path, files: list[Path]) -> tuple[Path | None, dict[str, Any]]:
    """Return the YAML file that names the classes, if there is one, and what it holds."""
    import yaml

    found = {}
    for file in (file for file in files if file.suffix.lower() in YAML):
        if file.stat().st_size > MAX_YAML_BYTES:
            raise ValueError(f"{file} is larger than the limit of {MAX_YAML_BYTES:,} bytes")
        try:  # BaseLoader builds only text, lists and mappings, so a class named "no" stays text
            content = yaml.load(read_text(file), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(f"{file} is not valid YAML ({' '.join(str(error).split())})") from None
        is_data = isinstance(content, dict) and content.keys() & {"names", "nc"}
        if not is_data and file.stem.lower() in ("data", "dataset"):
            raise ValueError(f"{file} names no classes: list them under names")
        if is_data:
            found[file] = content
    if len(found) > 1:
        raise ValueError(
            f"{root} has several YAML files with classes: give {min(found)} or another"
        )
    return next(iter(found.items()), (None, {}))


def _described_classes(file: Path, content: dict[str, Any]) -> list[str]:
    count, names = content.get("nc"), content.get("names")
    try:
        if names is None and int(content["nc"]) <= _MOST_UNNAMED:
            names = list(map(str, range(int(content["nc"]))))
        if isinstance(names, dict):
            names = [names[str(number)] for number in range(len(names))]
        if not isinstance(names, list) or int(count or len(names)) != len(names):
            raise ValueError
        classes = [" ".join(name.split()) for name in names]
    except (AttributeError, KeyError, TypeError, ValueError):
        classes = []
    if not classes or not all(classes):
        raise ValueError(f"{file}: names must name each class from 0 on, and nc must count them")
    return classes


def _listed_classes(files: list[Path]) -> list[str]:
    lists = {
        tuple(" ".join(row.text.split()) for row in read_rows(file)): file
        for file in files
        if file.name.lower() in _CLASS_FILES or file.suffix.lower() == ".names"
    }
    if () in lists:
        raise ValueError(f"{lists[()]} is empty: list the classes in it, one on each line")
    if len(lists) > 1:
        first, second, *_ = lists.values()
        raise ValueError(f"{first} and {second} list different classes: make them the same")
    return list(next(iter(lists), ()))


def _locate(text: str, listed_in: Path, within: str = "") -> Path | None:
    """Find a path that was written on another machine, or from another folder, by its ending."""
    if (whole := Path(within, text)).is_absolute() and whole.exists():
        return whole
    names = [name for name in PureWindowsPath(within, text).parts if name not in ("..", "\\")]
    endings = (listed_in.parent.joinpath(*names[start:]) for start in range(len(names) or 1))
    return next((path for path in endings if path.exists()), None)


def _photos_at(place: Path) -> list[Path]:
    """Return the images in a folder, or those that a text file lists."""
    if place.is_dir():
        return list(filter(is_image, list_files(place)))
    photos = []
    for row in read_rows(place):
        if not (photo := _locate(row.text, place)) or not is_image(photo):
            raise row.error(f"the path of an image, from {place.parent}")
        photos.append(photo)
    return photos


def _described_parts(
    file: Path, content: dict[str, Any], skipped: list[str]
) -> dict[str, list[Path]]:
    parts: dict[str, list[Path]] = defaultdict(list)
    for key in sorted(content.keys() & PARTS.keys()):
        entries = content[key] if isinstance(content[key], list) else [content[key]]
        for entry in (entry for entry in entries if entry not in ("", "null", "~")):
            within = content.get("path", "")
            if not isinstance(entry, str) or not isinstance(within, str):
                raise ValueError(f"{file}: path and {key} must be paths")
            if place := _locate(entry, file, within):
                parts[PARTS[key]] += _photos_at(place)
            elif PARTS[key] == "train":
                raise FileNotFoundError(f"{file} gives {entry} for {key}, and nothing is there")
            else:  # Roboflow names all three parts, whichever it exports
                skipped.append(f"{key} in {file}: nothing is at {entry}")
    return parts


def _found_parts(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Take the parts from Darknet's lists, such as ``train.txt``, or else from folders."""
    parts: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        if file.parent == root and file.suffix.lower() == ".txt" and file.stem.lower() in PARTS:
            parts[PARTS[file.stem.lower()]] += _photos_at(file)
    if not parts:
        for photo in filter(is_image, files):
            parts[part_of(photo, root)].append(photo)
    return parts


def _object(row: Row, classes: list[str], size: tuple[int, int], posed: bool) -> LabelledBox:
    count = len(row.text.split())
    number, *values = row.numbers((count,) if count >= 5 and (posed or count % 2) else (), _ROW)
    if not number.is_integer() or not 0 <= number < (len(classes) or _MOST_UNNAMED):
        raise row.error(f"a class number from 0 to {(len(classes) or _MOST_UNNAMED) - 1}")
    values = values[:4] if posed else values  # the rest are key points
    if len(values) == 4 and min(values[2:]) < 0:
        raise row.error("a width and a height that are not negative")
    if not all(-_SLACK <= value <= 1 + _SLACK for value in values):
        raise row.error("shares of the photo's width and height, from 0 to 1, and not pixels")
    xs, ys = values[::2], values[1::2]
    if len(values) == 4:
        xs, ys = ([centre - side / 2, centre + side / 2] for centre, side in (xs, ys))
    shares = min(xs), min(ys), max(xs), max(ys)
    box = [min(max(share, 0), 1) * side for share, side in zip(shares, size * 2, strict=True)]
    return LabelledBox(box, classes[int(number)] if classes else str(int(number)))


def label_files(files: list[Path]) -> dict[Path, list[Path]]:
    """Return the text files that go with each image among ``files``."""
    partners = Partners(file for file in files if file.suffix.lower() == ".txt")
    return {photo: partners.of(photo) for photo in filter(is_image, files)}


def _beyond(photos: list[Path], root: Path) -> list[Path]:
    """Return the files that lie with those of the photos that are not under ``root``."""
    folders = {photo.parent for photo in photos if not photo.is_relative_to(root)}
    beside = set()
    for folder in folders:
        before, images, after = f"{folder}{os.sep}".rpartition(f"{os.sep}images{os.sep}")
        beside.add(Path(before, "labels", after) if images else folder)
    return [file for folder in folders | beside if folder.is_dir() for file in list_files(folder)]


def read_yolo(root: Path, files: list[Path]) -> BoxFolder:
    """Read the ``files`` under ``root``. An image with no label file has no objects."""
    skipped: list[str] = []
    file, content = _description(root, files)
    classes = _described_classes(file, content) if file else _listed_classes(files)
    described = _described_parts(file, content, skipped) if file else {}
    photos = described or _found_parts(root, files)
    every = [photo for part in photos.values() for photo in part]
    labels = label_files(sorted({*files, *every, *_beyond(every, root)}))
    # Where a whole part or folder has no labels, it was never labelled, and is no background.
    labelled = {
        part if described else photo.parent
        for part in photos
        for photo in photos[part]
        if labels[photo]
    }
    parts, owners = defaultdict(list), dict[Path, Path]()
    for part, photo in dict.fromkeys((name, each) for name in photos for each in photos[name]):
        if (part if described else photo.parent) not in labelled:
            continue
        if len(labels[photo]) > 1:
            raise ValueError(f"{labels[photo][0]} and {labels[photo][1]} are both for {photo}")
        image = BoxImage(photo, next(iter(labels[photo]), photo))
        for label in labels[photo]:
            if owners.setdefault(label, photo) != photo:
                raise ValueError(f"{label} could be for {owners[label]} or {photo}: rename one")
            size, posed = image_size(photo), "kpt_shape" in content
            image.objects.extend(_object(row, classes, size, posed) for row in read_rows(label))
        parts[part].append(image)
    read = {image.path for part in parts.values() for image in part}
    if left := labels.keys() - read:
        skipped.append(such_as("images in no part, or in a part with no labels", left))
    folders = {label.parent for label in owners}
    texts = {each for each in files if each.parent in folders and each.suffix.lower() == ".txt"}
    texts -= {label for found in labels.values() for label in found}
    if texts := {each for each in texts if each.name.lower() not in _CLASS_FILES}:
        skipped.append(such_as("text files with no image", texts))
    if not classes:
        used = [int(o.name) for part in parts.values() for image in part for o in image.objects]
        classes = list(map(str, range(1 + max(used, default=0))))
    return BoxFolder(dict(parts), list(dict.fromkeys(classes)), skipped)
