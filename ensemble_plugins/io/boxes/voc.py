"""A folder of Pascal VOC's XML files and their images, as labelling tools save them."""

import math
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from ensemble_plugins.io.boxes.records import (
    BoxFolder,
    BoxImage,
    LabelledBox,
    Partners,
    part_of,
    scale_fractions,
    stated_size,
    turned,
)
from ensemble_plugins.io.images import is_image, with_examples
from ensemble_plugins.io.rows import read_rows
from ensemble_plugins.io.split_names import part_named

MAX_XML_BYTES = 16 << 20
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def parse_xml(path: Path) -> ElementTree.Element:
    if path.stat().st_size > MAX_XML_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_XML_BYTES:,} bytes for one image's XML")
    try:
        return ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise ValueError(f"{path} is not valid XML ({error}): correct or remove it") from None


def is_box(corners: list[float]) -> bool:
    x1, y1, x2, y2 = corners
    return all(map(math.isfinite, corners)) and x1 <= x2 and y1 <= y2


def _size(annotation: ElementTree.Element, path: Path) -> tuple[float, float]:
    try:
        return stated_size(*(annotation.findtext(f"size/{key}") for key in ("width", "height")))
    except ValueError:
        raise ValueError(f"{path}: expected numbers as its size's width and height") from None


def read_objects(
    annotation: ElementTree.Element, path: Path, only: str | None = None
) -> list[LabelledBox]:
    """Return the objects of one file, or those of the class ``only``."""
    objects = []
    for number, node in enumerate(annotation.findall("object"), 1):
        name = " ".join(node.findtext("name", "").split())
        if only not in (None, name):
            continue
        texts = [node.findtext(f"bndbox/{key}", "").strip() for key in _CORNERS]
        flag = node.findtext("difficult", "").strip().lower()
        try:
            corners = [float(text) for text in texts]
            if not name or not is_box(corners) or flag not in _FLAGS:
                raise ValueError
        except ValueError:
            raise ValueError(
                f"{path}, object {number}: expected a name, a bndbox with xmin <= xmax and "
                f"ymin <= ymax, and perhaps difficult 0 or 1, found {name!r}, {texts} and {flag!r}"
            ) from None
        angle = node.findtext("attributes/attribute[name='rotation']/value", "").strip()  # CVAT's
        if angle:
            size = _size(annotation, path)
            try:
                corners = turned(corners, float(angle), size)
            except ValueError as error:
                raise ValueError(f"{path}, object {number}, rotation {angle!r}: {error}") from None
        objects.append(LabelledBox(corners, name, _FLAGS[flag]))
    return objects


def _read_images(root: Path, files: list[Path], skipped: list[str]) -> list[BoxImage]:
    photos = list(filter(is_image, files))
    partners, by_name = Partners(photos), defaultdict(list)
    for photo in photos:
        by_name[photo.name.lower()].append(photo)
    images: dict[Path, BoxImage] = {}
    others = []
    for file in (file for file in files if file.suffix.lower() == ".xml"):
        if (annotation := parse_xml(file)).tag != "annotation":
            others.append(file)
            continue
        # Files are often renamed in pairs, so the name inside counts only in doubt.
        name = PureWindowsPath(annotation.findtext("filename", "").strip()).name.lower()
        found = partners.of(file) or by_name[name]
        found = [photo for photo in found if photo.name.lower() == name] or found
        if not found:
            raise FileNotFoundError(
                f"{file} has no image: put one of its name beside it, or in JPEGImages or images"
            )
        if len(found) > 1:
            raise ValueError(f"{file} could be for {found[0]} or {found[1]}: rename or remove one")
        if (photo := found[0]) in images:
            raise ValueError(f"{images[photo].source} and {file} are both for {photo}: remove one")
        objects = read_objects(annotation, file)
        images[photo] = BoxImage(photo, file, _size(annotation, file), objects)
    if not images:
        seen = f", and {others[0]} is not one" if others else ""
        raise ValueError(
            f"{root} holds no Pascal VOC annotation{seen}: export as VOC, COCO or YOLO"
        )
    if others:
        skipped.append(with_examples("XML files that are not Pascal VOC annotations", others))
    if unlabelled := set(photos) - images.keys():
        skipped.append(with_examples("images with no XML file", unlabelled))
    return list(images.values())


def _split_lists(files: list[Path]) -> dict[str, Path]:
    """Return the file under ``ImageSets/Main`` for each part, and for ``trainval``."""
    lists: dict[str, Path] = {}
    for file in files:
        folder, name = file.parent.as_posix().lower(), file.stem.lower()
        part = name if name == "trainval" else part_named(name)
        in_place = folder.endswith(("imagesets", "imagesets/main"))
        if part and in_place and file.suffix.lower() == ".txt":
            if part in lists:
                raise ValueError(
                    f"{lists[part]} and {file} both list the part {part}: "
                    "give the folder of one set, or remove one of the two"
                )
            lists[part] = file
    return lists


def _listed(file: Path, by_name: dict[str, list[BoxImage]], skipped: list[str]) -> list[BoxImage]:
    rows = read_rows(file)
    names = [PureWindowsPath(row.text) for row in rows]
    found = [by_name.get(name.name) or by_name.get(name.stem, []) for name in names]
    if rows and not any(found) and file.stem.lower().startswith("test"):  # as in VOC 2012
        skipped.append(f"{file}, whose images have no XML files")
        return []
    for row, images in zip(rows, found, strict=True):
        if len(images) != 1:
            raise row.error("the name of exactly one XML file")
    return list({images[0].path: images[0] for images in found}.values())


def read_voc(root: Path, files: list[Path]) -> BoxFolder:
    """Read the ``files`` under ``root``. Parts come from ``ImageSets``, or else from folders."""
    skipped: list[str] = []
    images = _read_images(root, files, skipped)
    scale_fractions(images)
    parts: dict[str, list[BoxImage]] = defaultdict(list)
    if lists := _split_lists(files):
        by_name = defaultdict(list)
        for image in images:
            by_name[image.source.stem].append(image)
        parts.update({part: _listed(file, by_name, skipped) for part, file in lists.items()})
        listed = {image.path for part in parts.values() for image in part}
        # Whatever trainval has beyond train and val trains too.
        placed = {image.path for image in parts["train"] + parts["val"]}
        parts["train"] += [image for image in parts.pop("trainval", []) if image.path not in placed]
        if unlisted := [image.source for image in images if image.path not in listed]:
            skipped.append(with_examples("XML files that no list under ImageSets names", unlisted))
    else:
        for image in images:
            parts[part_of(image.path, root)].append(image)
    spelling: dict[str, tuple[str, Path]] = {}
    for image in (image for part in parts.values() for image in part):
        for each in image.objects:
            name, source = spelling.setdefault(each.name.casefold(), (each.name, image.source))
            if name != each.name:
                raise ValueError(
                    f"{source} has the class {name!r}, and {image.source} has {each.name!r}: "
                    "spell them alike, or make them differ in more than letter case"
                )
    return BoxFolder(dict(parts), sorted(name for name, _ in spelling.values()), skipped)
