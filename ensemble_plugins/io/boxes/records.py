"""Images with labelled boxes, and what the COCO, Pascal VOC and YOLO readers share."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_plugins.io.images import image_size, walk_files
from ensemble_plugins.io.split_names import part_named

_KIND_FOLDERS = {
    *("images", "image", "img", "imgs", "jpegimages"),
    *("annotations", "annotation", "labels", "label", "xml", "xmls"),
}
SLACK = 0.05
"""The fraction of a photo's side by which labelling tools let a box pass its edge."""
_STRAY_SHARE = 0.02  # of the boxes, which may lie mostly outside their photos
_TOO_SMALL = 2  # pixels. A box that ends this near the origin was given in fractions of the photo


@dataclass(frozen=True)
class LabelledBox:
    box: list[float]
    """x1, y1, x2, y2, in the pixels of the upright photo."""
    name: str
    crowd: bool = False
    """Whether finding it is neither a hit nor a mistake, as with a difficult object."""


@dataclass(frozen=True)
class BoxImage:
    path: Path
    source: Path
    """The file that gives its boxes."""
    stated_size: tuple[float, float] = (0, 0)
    """The width and height that ``source`` gives, with 0 for none."""
    objects: list[LabelledBox] = field(default_factory=list)


@dataclass
class BoxFolder:
    parts: dict[str, list[BoxImage]]
    """``train``, and ``val`` and ``test`` where the data has them."""
    classes: list[str]
    skipped: list[str] = field(default_factory=list)


def list_files(root: Path) -> list[Path]:
    return sorted(walk_files(root, []))


def part_of(path: Path, root: Path) -> str:
    """Return the part that a folder between ``root`` and the file names, or else ``train``."""
    names = reversed(path.relative_to(root).parent.parts)
    return next(filter(None, map(part_named, names)), "train")


class Partners:
    """Finds the file that goes with another: ``labels/train/a.txt`` for ``images/train/a.jpg``."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.by_place = defaultdict(list)
        for path in paths:
            self.by_place[self._place(path)].append(path)

    @staticmethod
    def _place(path: Path) -> tuple[str, ...]:
        folders = (name.lower() for name in path.parent.parts)
        return (*(name for name in folders if name not in _KIND_FOLDERS), path.stem.lower())

    def of(self, path: Path) -> list[Path]:
        found = self.by_place.get(self._place(path), [])
        return [each for each in found if each.stem == path.stem] or found


def stated_size(width: Any, height: Any) -> tuple[float, float]:
    """Read a width and a height, which tools leave out, blank or 0 when they do not know them."""
    return float(str(width or "").strip() or 0), float(str(height or "").strip() or 0)


def turned(box: list[float], degrees: float, size: tuple[float, float]) -> list[float]:
    """Return the upright box around one that is turned about its centre, cut at a stated size."""
    if not degrees:
        return box
    if not math.isfinite(degrees) or max(box) <= _TOO_SMALL:
        raise ValueError("a turned box needs a finite angle, and corners in pixels")
    cos, sin = (abs(f(math.radians(degrees))) for f in (math.cos, math.sin))
    starts, ends = np.reshape(box, (2, 2))
    centre, reach = (starts + ends) / 2, np.array([[cos, sin], [sin, cos]]) @ (ends - starts) / 2
    corners = np.array([centre - reach, centre + reach])
    if min(size) > 0 and (centre <= size).all():  # `check_inside` must still see a stray box
        corners = corners.clip(0, size)
    return corners.round(6).flatten().tolist()


def _fractional(boxes: Sequence[np.ndarray]) -> list[int]:
    """Return the images whose boxes are given from 0 to 1. Merged data sets may have both kinds."""
    labelled = [i for i, corners in enumerate(boxes) if (corners[:, 2:] > corners[:, :2]).any()]
    small = [i for i in labelled if boxes[i].max() <= _TOO_SMALL]
    # Among boxes in pixels, [0, 0, 1, 1] is a stray click.
    return small if small == labelled or any((boxes[i] % 1).any() for i in small) else []


def scale_fractions(images: Sequence[BoxImage]) -> None:
    """Turn the boxes that are given as fractions of their photos into pixels."""
    boxes = [np.reshape([each.box for each in image.objects], (-1, 4)) for image in images]
    for index in _fractional(boxes):
        image, corners = images[index], boxes[index]
        if corners.max() > 1 + SLACK:
            raise ValueError(
                f"{image.source} gives the boxes of {image.path} from 0 to 1, and one ends outside "
                "the photo, so they may be centres or corners in another order: give them in pixels"
            )
        pixels = (corners.clip(0, 1) * (image_size(image.path) * 2)).tolist()
        image.objects[:] = [
            replace(each, box=box) for each, box in zip(image.objects, pixels, strict=True)
        ]


def checked_size(path: Path, stated: tuple[float, float], source: object) -> tuple[int, int]:
    """Return a photo's upright width and height, and refuse annotations made for another size."""
    size = image_size(path)
    if min(stated) > 0 and stated != size:
        cause = "If it was resized after it was labelled, scale the boxes and their size too"
        if stated == size[::-1]:
            cause = (
                "Boxes must refer to the photo as its EXIF tag turns it. If they were drawn "
                "without that turn, remove the tag; otherwise swap the width and height"
            )
        raise ValueError(
            f"{source} gives {path} as {stated[0]:g} x {stated[1]:g}, but upright it is "
            f"{size[0]} x {size[1]}. {cause}"
        )
    return size


def check_inside(
    paths: Sequence[Any], boxes: Sequence[np.ndarray], sizes: Sequence[tuple[int, int]]
) -> None:
    """Refuse boxes that were drawn for other photos, which shows even where no size is stated."""
    if fractional := _fractional(boxes):
        raise ValueError(
            f"the boxes of {paths[fractional[0]]} are given from 0 to 1: give them in pixels"
        )
    strays = []
    for path, corners, size in zip(paths, boxes, sizes, strict=True):
        centres = (corners[:, :2] + corners[:, 2:]) / 2
        strays += [(path, size, box) for box in corners[((centres < 0) | (centres > size)).any(1)]]
    if not strays:
        return
    (path, (width, height), box), total = strays[0], sum(map(len, boxes))
    message = (
        f"{len(strays):,} of {total:,} boxes lie mostly outside their photos, first "
        f"{box.round(1).tolist()} in {path}, which upright is {width} x {height}"
    )
    if len(strays) > _STRAY_SHARE * total:
        raise ValueError(f"{message}: were the photos resized or turned after they were labelled?")
    warnings.warn(message, stacklevel=2)
