"""A folder of labelled boxes in any of the three formats, and its splits."""

from pathlib import Path
from typing import TypeVar

from ensemble_plugins.io.boxes.coco import find_parts, read_coco_folder
from ensemble_plugins.io.boxes.records import BoxFolder, BoxImage, list_files
from ensemble_plugins.io.boxes.voc import read_voc
from ensemble_plugins.io.boxes.yolo import YAML, label_files, read_yolo
from ensemble_plugins.io.images import file_identity, require_folder, such_as

FORMATS = ("coco", "voc", "yolo")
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


def _keep_apart(folder: BoxFolder) -> None:
    """Leave each image in one part. A part that only repeats the training images is no part."""
    parts = {
        name: {file_identity(image.path): image for image in folder.parts.get(name, ())}
        for name in ("test", "val", "train")
    }
    folder.parts, taken = {}, set[object]()
    for name, images in parts.items():
        if name != "train" and images and images.keys() == parts["train"].keys():
            folder.skipped.append(f"the part {name}, which repeats the training images")
            continue
        if shared := [image.path for key, image in images.items() if key in taken]:
            folder.skipped.append(such_as(f"images of {name} that are also held out", shared))
        if kept := [image for key, image in images.items() if key not in taken]:
            folder.parts[name] = kept
        taken.update(images)


def read_box_folder(source: Path, kind: str | None = None) -> BoxFolder:
    """Read a COCO, Pascal VOC or YOLO folder, or the folder of one of YOLO's YAML files."""
    if kind not in (None, *FORMATS):
        raise ValueError(f"unknown format {kind!r}: choose from {', '.join(FORMATS)}")
    is_yaml = source.suffix.lower() in YAML and source.is_file()
    root = source.parent if is_yaml else source
    require_folder(root)
    if kind == "coco" or (not kind and not is_yaml and "train" in find_parts(root)):
        return read_coco_folder(root)
    files = list_files(root)
    if is_yaml:
        files = [file for file in files if file == source or file.suffix.lower() not in YAML]
    kind = "yolo" if is_yaml else kind or _format_of(root, files)
    folder = (read_voc if kind == "voc" else read_yolo)(root, files)
    _keep_apart(folder)
    if "train" not in folder.parts:
        raise ValueError(f"{source} has no labelled training images: add a part named train")
    return folder


def cut_split(images: list[T], split: str) -> list[T]:
    """Return every tenth image for ``"val"``, the others for ``"train"``, and otherwise all."""
    if split not in ("train", "val"):
        return images
    return [image for index, image in enumerate(images) if (index % 10 == 0) == (split == "val")]


def split_of(parts: dict[str, list[BoxImage]], split: str) -> list[BoxImage]:
    """``val`` without ``test`` serves as the test. With neither, every fifth image does."""
    if split == "all":
        every = (image for name in ("train", "val", "test") for image in parts.get(name, ()))
        return list({file_identity(image.path): image for image in every}.values())
    images, held_out = parts["train"], [parts[name] for name in ("test", "val") if name in parts]
    if split == "test" and held_out:
        return held_out[0]
    if len(held_out) == 2:
        return parts.get(split) or images + parts["val"]
    if not held_out:
        images = [image for i, image in enumerate(images) if (i % 5 == 0) == (split == "test")]
    return cut_split(images, split)
