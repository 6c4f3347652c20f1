"""A folder of labelled boxes in any of the three formats, and its splits."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ensemble_plugins.io.boxes.coco import find_parts, read_coco_folder
from ensemble_plugins.io.boxes.records import BoxFolder, BoxImage, list_files
from ensemble_plugins.io.boxes.voc import read_voc
from ensemble_plugins.io.boxes.yolo import YAML, label_files, read_yolo
from ensemble_plugins.io.copies import are_copies
from ensemble_plugins.io.cuts import content_groups, held_out_groups
from ensemble_plugins.io.images import file_identity, require_folder, with_examples
from ensemble_plugins.io.once import once
from ensemble_plugins.io.signatures import signatures_of
from ensemble_plugins.io.spelling import one_spelling

FORMATS = ("coco", "voc", "yolo")
_SHARES = {"test": 0.2, "val": 0.1}
T = TypeVar("T")


def _format_of(root: Path, files: list[Path]) -> str:
    xml = next((file for file in files if file.suffix.lower() == ".xml"), None)
    text = next((found[0] for found in label_files(files).values() if found), None)
    if xml and text:
        raise ValueError(
            f"{root} holds both Pascal VOC labels ({xml}) and YOLO ones ({text}): move one kind "
            "away, or set format to voc or yolo under each of the config's data sets"
        )
    if not xml and not text:
        raise FileNotFoundError(
            f"{root} holds no COCO annotations (annotations.json, train.json, "
            "annotations/instances_train.json or train/_annotations.coco.json), and no Pascal VOC "
            "or YOLO labels (an .xml or .txt file named as each image is)"
        )
    return "voc" if xml else "yolo"


def _each_once(images: Iterable[BoxImage]) -> dict[object, BoxImage]:
    """Return the photos by their files. One that is listed twice has the boxes of both entries."""
    found: dict[object, BoxImage] = {}
    for image in images:
        if first := found.get(key := file_identity(image.path)):
            others = [each for each in first.objects if each not in image.objects]
            image = replace(image, objects=others + image.objects)
        found[key] = image
    return found


def _keep_apart(folder: BoxFolder) -> None:
    """Leave each image in one part. A part that only repeats the training images is no part."""
    parts = {name: _each_once(folder.parts.get(name, ())) for name in ("test", "val", "train")}
    folder.parts, taken = {}, set[object]()
    for name, images in parts.items():
        if name != "train" and images and images.keys() == parts["train"].keys():
            folder.skipped.append(f"the part {name}, which repeats the training images")
            continue
        if shared := [image.path for key, image in images.items() if key in taken]:
            folder.skipped.append(with_examples(f"images of {name} that are also held out", shared))
        if kept := [image for key, image in images.items() if key not in taken]:
            folder.parts[name] = kept
        taken.update(images)


def _spell_alike(folder: BoxFolder, source: Path) -> None:
    """Give each class one name in all the parts."""
    images = [image for part in folder.parts.values() for image in part]
    places = {each.name: image.source for image in images for each in image.objects}
    names = one_spelling(dict.fromkeys(folder.classes, source) | places)
    if any(name != spelled for name, spelled in names.items()):
        folder.classes = list(dict.fromkeys(names[name] for name in folder.classes))
        for image in images:
            image.objects[:] = [replace(each, name=names[each.name]) for each in image.objects]


def read_box_folder(source: Path, kind: str | None = None) -> BoxFolder:
    """Read a COCO, Pascal VOC or YOLO folder, or the folder of one of YOLO's YAML files."""
    return once((BoxFolder, source, kind), lambda: _read_box_folder(source, kind))


def _read_box_folder(source: Path, kind: str | None) -> BoxFolder:
    if kind not in (None, *FORMATS):
        raise ValueError(f"unknown format {kind!r}: choose from {', '.join(FORMATS)}")
    is_yaml = source.suffix.lower() in YAML and source.is_file()
    root = source.parent if is_yaml else source
    require_folder(root)
    if kind == "coco" or (not kind and not is_yaml and "train" in find_parts(root)):
        folder = read_coco_folder(root)
    else:
        files = list_files(root)
        if is_yaml:
            files = [file for file in files if file == source or file.suffix.lower() not in YAML]
        kind = "yolo" if is_yaml else kind or _format_of(root, files)
        folder = (read_voc if kind == "voc" else read_yolo)(root, files)
    _spell_alike(folder, source)
    _keep_apart(folder)
    if "train" not in folder.parts:
        raise ValueError(f"{source} has no labelled training images: add a part named train")
    return folder


def cut_split(images: list[T], split: str) -> list[T]:
    """Return every tenth image for ``"val"``, the others for ``"train"``, and otherwise all."""
    if split not in ("train", "val"):
        return images
    return [image for index, image in enumerate(images) if (index % 10 == 0) == (split == "val")]


def _cut(images: list[BoxImage], part: str, stable: bool) -> tuple[list[BoxImage], list[BoxImage]]:
    """Return the images that train, and those that are held out as ``part``."""
    if stable:
        groups = content_groups([image.path for image in images])
        with_boxes = {group for group, image in zip(groups, images, strict=True) if image.objects}
        # The occlusion report covers each scored image with a patch of another.
        held = held_out_groups(part, [with_boxes, set(groups)], _SHARES[part], (2, 1))
        sides = [group in held for group in groups]
    else:
        sides = [number % round(1 / _SHARES[part]) == 0 for number in range(len(images))]
    pairs = list(zip(images, sides, strict=True))
    return [image for image, side in pairs if not side], [image for image, side in pairs if side]


def _without_copies(images: list[BoxImage], held_out: list[BoxImage]) -> list[BoxImage]:
    found = are_copies(
        *(signatures_of([each.path for each in side]) for side in (images, held_out))
    )
    return [image for image, is_copy in zip(images, found, strict=True) if not is_copy]


def split_of(parts: dict[str, list[BoxImage]], split: str, stable: bool = True) -> list[BoxImage]:
    """``val`` without ``test`` serves as the test. With neither, a fifth of the images does.

    A ``stable`` split goes by each image's content, and holds no copy of a test image. Otherwise
    it goes by the images' order.
    """
    if split == "all":
        every = (image for name in ("train", "val", "test") for image in parts.get(name, ()))
        return list({file_identity(image.path): image for image in every}.values())
    images, held_out = parts["train"], [parts[name] for name in ("test", "val") if name in parts]
    images, test = (images, held_out[0]) if held_out else _cut(images, "test", stable)
    if split == "test":
        return test
    if held_out[1:]:
        if split == "val":
            return parts["val"]
        images, test = (
            (images, test + parts["val"]) if split == "train" else (images + parts["val"], test)
        )
    elif split != "trainval":
        images = _cut(images, "val", stable)[split == "val"]
    return _without_copies(images, test) if stable else images
