"""A folder of COCO-format annotations and their images."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ensemble_plugins.io.boxes.records import (
    BoxFolder,
    BoxImage,
    LabelledBox,
    scale_fractions,
    stated_size,
    turned,
)
from ensemble_plugins.io.images import require_folder, require_images, with_examples
from ensemble_plugins.io.rows import read_text
from ensemble_plugins.io.split_names import part_named

# What tools put around a part's name, as in instances_Train.json or val_annotations.coco.json.
_WORDS = r"(?:[ _.-]?(?:instances?|annotations?|coco)[ _.-]?)*"
_STEM = re.compile(rf"{_WORDS}(.*?){_WORDS}", re.IGNORECASE | re.DOTALL)
_OTHER_TASKS = ("captions_", "image_info_", "panoptic_", "person_keypoints_", "stuff_")


def _bare_name(file: Path) -> str:
    match = _STEM.fullmatch(file.stem)
    assert match is not None
    return match[1]


def _own_name(root: Path, file: Path) -> str:
    """Return the name of a file's part as the user spelt it, which its folder of images shares."""
    folders = file.relative_to(root).parent.parts
    names = [*folders, _bare_name(file), *re.split(r"[\W_]+", _bare_name(file))]
    return next(filter(part_named, names), _bare_name(file))


def _holds_boxes(file: Path) -> bool:
    """Whether a file is named or written as COCO's are. Other tools keep JSON beside images too."""
    name = _bare_name(file)
    if not name or part_named(name):
        return True
    if file.name.lower().startswith(_OTHER_TASKS):
        return False
    content = file.read_bytes()
    return b'"categories"' in content and b'"annotations"' in content


def _annotation_files(root: Path) -> list[Path]:
    require_folder(root)

    def within(folder: Path) -> list[Path]:
        entries = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
        files = [each for each in entries if each.suffix.lower() == ".json" and each.is_file()]
        for each in entries:
            if (each.name.lower() == "annotations" or part_named(each.name)) and each.is_dir():
                files += within(each)
        return files

    return list(filter(_holds_boxes, within(root)))


def _parts_of(root: Path, files: list[Path]) -> dict[str, tuple[Path, str]]:
    named = defaultdict(list)
    for file in files:
        named[part_named(_own_name(root, file))].append(file)
    unnamed = named.pop(None, [])
    if unnamed and "train" not in named:
        named["train"] = unnamed
    # The plainest name comes first: train.json before train_old.json.
    first = {
        part: min(own, key=lambda f: len(_bare_name(f))) for part, own in named.items() if part
    }
    return {part: (file, _own_name(root, file)) for part, file in first.items()}


def find_parts(root: Path) -> dict[str, tuple[Path, str]]:
    """Return the annotation file and own name of each of ``train``, ``val`` and ``test`` found."""
    return _parts_of(root, _annotation_files(root))


def _object(entry: dict[str, Any], names: dict[Any, str], image: BoxImage) -> LabelledBox:
    x, y, width, height = map(float, entry["bbox"])
    if not math.isfinite(x + y + width + height) or min(width, height) < 0:
        raise ValueError
    crowd = any(int(entry.get(key) or 0) for key in ("iscrowd", "ignore"))
    attributes = entry.get("attributes")  # CVAT's
    degrees = float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0
    box = turned([x, y, x + width, y + height], degrees, image.stated_size)
    return LabelledBox(box, names[entry["category_id"]], crowd)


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
    place = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
    inside = (name, f"images/{name}", f"{name}/images", "images", "data", "")
    folders = [start / each for start in (place, root) for each in inside]
    first = next(iter(files.values()))
    folder = next((folder for folder in folders if (folder / first).is_file()), root / "images")
    images = {key: BoxImage(folder / path, file, sizes[key]) for key, path in files.items()}
    require_images((image.path for image in images.values()), file)
    for number, entry in enumerate(annotations, 1):
        try:
            image = images[entry["image_id"]]
            image.objects.append(_object(entry, names, image))
        except (KeyError, TypeError, ValueError):
            raise ValueError(
                f"{file}, annotation {number}: expected a listed image_id and category_id, and a "
                f"bbox of x, y, width and height, found {str(entry)[:120]}"
            ) from None
    scale_fractions(list(images.values()))
    return list(images.values()), list(dict.fromkeys(names.values()))


def read_coco_folder(root: Path) -> BoxFolder:
    """Read every part. The classes are those of the training part."""
    files = _annotation_files(root)
    if "train" not in (found := _parts_of(root, files)):
        raise FileNotFoundError(
            f"{root} holds no COCO annotations: save them as annotations.json, train.json, "
            "annotations/instances_train.json or train/_annotations.coco.json"
        )
    parts = {part: read_coco(root, *place) for part, place in found.items()}
    folder = BoxFolder({part: images for part, (images, _) in parts.items()}, parts["train"][1])
    read = {image.path: image.objects for images in folder.parts.values() for image in images}
    others = sorted(set(files) - {file for file, _ in found.values()})
    for file in others:
        for image in read_coco(root, file, _own_name(root, file))[0]:
            if set(map(repr, image.objects)) != set(map(repr, read.get(image.path, [None]))):
                raise ValueError(
                    f"{file} labels {image.path}, which is missing or labelled otherwise in "
                    f"{', '.join(str(each.relative_to(root)) for each, _ in found.values())}: "
                    "keep one file for each of train, val and test, and move the others away"
                )
    if others:
        folder.skipped.append(with_examples("annotation files that only repeat the others", others))
    return folder
