"""A folder of COCO-format annotations and their images."""

import json
import math
from pathlib import Path
from typing import Any

from ensemble_plugins.io.boxes.records import BoxFolder, BoxImage, LabelledBox, stated_size
from ensemble_plugins.io.images import require_folder, require_images
from ensemble_plugins.io.rows import read_text

_NAMES = {
    "train": ("train", "train2017"),
    "val": ("val", "valid", "val2017"),
    "test": ("test",),
    "all": ("annotations",),
}
_FILES = ("{}.json", "annotations/{}.json", "annotations/instances_{}.json")
_FILES_BESIDE_IMAGES = ("{}/_annotations.coco.json",)


def find_parts(root: Path) -> dict[str, tuple[Path, str]]:
    """Return the annotation file and own name of each of ``train``, ``val`` and ``test`` found."""
    require_folder(root)
    parts: dict[str, tuple[Path, str]] = {}
    for part, names in _NAMES.items():
        forms = _FILES + _FILES_BESIDE_IMAGES
        files = [(root / form.format(name), name) for name in names for form in forms]
        if found := [file for file in files if file[0].is_file()]:
            parts.setdefault("train" if part == "all" else part, found[0])
    return parts


def _object(entry: dict[str, Any], names: dict[Any, str]) -> LabelledBox:
    x, y, width, height = map(float, entry["bbox"])
    if not math.isfinite(x + y + width + height) or min(width, height) < 0:
        raise ValueError
    crowd = bool(int(entry.get("iscrowd") or 0))
    return LabelledBox([x, y, x + width, y + height], names[entry["category_id"]], crowd)


def _class_name(name: Any, file: Path) -> str:
    if name is None or not str(name).strip():
        raise ValueError(f"{file} has a category whose name is {name!r}: give each a name")
    return str(name).strip()


def read_coco(root: Path, file: Path, name: str) -> tuple[list[BoxImage], list[str]]:
    """Return the images of one part, and its classes in the file's order."""
    try:
        content = json.loads(read_text(file))
    except json.JSONDecodeError as error:
        raise ValueError(f"{file}, line {error.lineno}: not valid JSON ({error.msg})") from None
    try:
        names = {entry["id"]: _class_name(entry["name"], file) for entry in content["categories"]}
        files = {e["id"]: e["file_name"].replace("\\", "/") for e in content["images"]}
        annotations = list(content["annotations"])
    except (AttributeError, KeyError, TypeError):
        raise ValueError(
            f"{file} is not in COCO's format: it needs images (id, file_name), "
            "categories (id, name) and annotations"
        ) from None
    try:
        sizes = {e["id"]: stated_size(e.get("width"), e.get("height")) for e in content["images"]}
    except ValueError as error:
        raise ValueError(f"{file}: an image's width and height must be numbers ({error})") from None
    if not files or len(files) != len(content["images"]):
        raise ValueError(f"{file} must list at least one image, and give each its own id")
    folders = [root / name, root / "images" / name, root / "images", root]
    first = next(iter(files.values()))
    folder = next((folder for folder in folders if (folder / first).is_file()), root / "images")
    images = {key: BoxImage(folder / path, file, sizes[key]) for key, path in files.items()}
    require_images((image.path for image in images.values()), file)
    for number, entry in enumerate(annotations, 1):
        try:
            images[entry["image_id"]].objects.append(_object(entry, names))
        except (KeyError, TypeError, ValueError):
            raise ValueError(
                f"{file}, annotation {number}: expected a listed image_id and category_id, and a "
                f"bbox of x, y, width and height, found {str(entry)[:120]}"
            ) from None
    return list(images.values()), list(dict.fromkeys(names.values()))


def read_coco_folder(root: Path) -> BoxFolder:
    """Read every part. The classes are those of the training part."""
    if "train" not in (found := find_parts(root)):
        raise FileNotFoundError(
            f"{root} holds no COCO annotations: save them as annotations.json, train.json, "
            "annotations/instances_train.json or train/_annotations.coco.json"
        )
    parts = {part: read_coco(root, *place) for part, place in found.items()}
    return BoxFolder({part: images for part, (images, _) in parts.items()}, parts["train"][1])
