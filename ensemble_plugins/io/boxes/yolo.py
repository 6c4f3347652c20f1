"""A folder of YOLO's text labels and their images, as labelling tools save them."""

import os
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any

from ensemble_plugins.io.boxes.records import (
    SLACK,
    BoxFolder,
    BoxImage,
    LabelledBox,
    Partners,
    list_files,
    part_of,
)
from ensemble_plugins.io.images import image_size, is_image, with_examples
from ensemble_plugins.io.rows import Row, read_rows, read_text
from ensemble_plugins.io.split_names import part_named

YAML = (".yaml", ".yml")
MAX_YAML_BYTES = 1 << 20
_CLASS_FILES = ("classes.txt", "_darknet.labels", "labels.txt")
_MOST_UNNAMED = 10_000
_EMPTY = ("", "null", "~")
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


def _existing(*pieces: str | Path) -> Path | None:
    """Join the pieces of a path, which may be written for Windows, and return it if it exists."""
    path = Path(*(str(piece).replace("\\", "/") for piece in pieces)).absolute()
    if not path.exists():
        return None
    # Links below the last ".." stay, since the labels lie beside the link and not its target.
    cut = max((place + 1 for place, name in enumerate(path.parts) if name == ".."), default=0)
    return Path(*path.parts[:cut]).resolve().joinpath(*path.parts[cut:]) if cut else path


def _by_ending(folder: Path, *pieces: str) -> Path | None:
    """Find a path that was written on another machine under ``folder``, by its longest ending."""
    names = [name for name in PureWindowsPath(*pieces).parts if name not in ("..", "\\")]
    endings = (_existing(folder, *names[start:]) for start in range(len(names) or 1))
    return next(filter(None, endings), None)


def _listed_photo(text: str, listing: Path) -> Path | None:
    here = None if text.startswith("./") else _existing(text)
    return _existing(listing.parent, text) or here or _by_ending(listing.parent, text)


def _places(file: Path, within: str, entries: list[str]) -> list[Path | None]:
    """Find the entries of a YAML file as Ultralytics does, all from one root.

    It reads a relative ``path`` from the current folder or from ``datasets`` there, and YOLOv5
    from the folder above the YAML file's. An entry that is not found loses its leading ``../``.
    """

    def places_from(start: Path) -> list[Path | None]:
        return [
            _existing(start, within, entry) or _existing(start, within, entry.removeprefix("../"))
            for entry in entries
        ]

    starts = [file.parent]
    if Path(within).parts:
        starts += [Path.cwd(), Path.cwd() / "datasets"]
        starts += [file.parent / ".."] * within.startswith("..")
    elif not any(places_from(file.parent)):
        starts += [Path.cwd()]
    readings = {
        tuple(place and place.resolve() for place in places): places
        for places in map(places_from, reversed(starts))
        if any(places)
    }
    if len(readings) > 1:
        first, second, *_ = (next(filter(None, places)) for places in readings.values())
        raise ValueError(f"{file} could mean {first} or {second}: make its `path` absolute")
    if readings:
        return readings.popitem()[1]
    return [_by_ending(file.parent, within, entry) for entry in entries]


def _photos_at(place: Path) -> list[Path]:
    """Return the images in a folder, or those that a text file lists."""
    if place.is_dir():
        return list(filter(is_image, list_files(place)))
    photos = []
    for row in read_rows(place):
        if not (photo := _listed_photo(row.text, place)) or not is_image(photo):
            raise row.error(f"the path of an image, from {place.parent}")
        photos.append(photo)
    return photos


def _described_parts(
    file: Path, content: dict[str, Any], skipped: list[str]
) -> dict[str, list[Path]]:
    parts: dict[str, list[Path]] = defaultdict(list)
    within = content.get("path", "")
    given = [
        (key, part, entry)
        for key, value in sorted(content.items())
        if (part := part_named(key))
        for entry in (value if isinstance(value, list) else [value])
        if entry not in _EMPTY
    ]
    if not all(isinstance(text, str) for text in (within, *(entry for *_, entry in given))):
        raise ValueError(f"{file}: path, train, val and test must be paths")
    places = _places(file, "" if within in _EMPTY else within, [entry for *_, entry in given])
    for (key, part, entry), place in zip(given, places, strict=True):
        if place:
            parts[part] += _photos_at(place)
        elif part == "train":
            raise FileNotFoundError(f"{file} gives {entry} for {key}, and nothing is there")
        else:  # Roboflow names all three parts, whichever it exports
            skipped.append(f"{key} in {file}: nothing is at {entry}")
    return parts


def _found_parts(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Take the parts from Darknet's lists, such as ``train.txt``, or else from folders."""
    parts: dict[str, list[Path]] = defaultdict(list)
    photos = {file.stem for file in files if file.parent == root and is_image(file)}
    for file in (file for file in files if file.parent == root and file.suffix.lower() == ".txt"):
        if (part := part_named(file.stem)) and file.stem not in photos:
            parts[part] += _photos_at(file)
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
    xs, ys = values[::2], values[1::2]
    if len(values) == 4:
        xs, ys = ([centre - side / 2, centre + side / 2] for centre, side in (xs, ys))
    shares = min(xs), min(ys), max(xs), max(ys)
    # The corners of a turned box may lie well outside the photo, but its centre does not.
    for low, high in (shares[::2], shares[1::2]):
        if not -SLACK <= (low + high) / 2 <= 1 + SLACK or high - low > 2:
            raise row.error("fractions of the photo's width and height, and not pixels")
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
    root, files = root.absolute(), [file.absolute() for file in files]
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
            rows = {tuple(row.text.split()): row for row in read_rows(label)}  # without repeats
            image.objects.extend(_object(row, classes, size, posed) for row in rows.values())
        parts[part].append(image)
    read = {image.path for part in parts.values() for image in part}
    if left := labels.keys() - read:
        skipped.append(with_examples("images in no part, or in a part with no labels", left))
    folders = {label.parent for label in owners}
    texts = {each for each in files if each.parent in folders and each.suffix.lower() == ".txt"}
    texts -= {label for found in labels.values() for label in found}
    if texts := {each for each in texts if each.name.lower() not in _CLASS_FILES}:
        skipped.append(with_examples("text files with no image", texts))
    if not classes:
        used = [int(o.name) for part in parts.values() for image in part for o in image.objects]
        classes = list(map(str, range(1 + max(used, default=0))))
    return BoxFolder(dict(parts), list(dict.fromkeys(classes)), skipped)
