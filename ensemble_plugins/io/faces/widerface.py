"""WIDER FACE's official text annotations."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ensemble_plugins.io.images import require_folder, require_images
from ensemble_plugins.io.rows import Row, read_records

OCCLUSION_LEVELS = ("none", "partial", "heavy")
_FACE = "x, y, width, height, blur, expression, illumination, invalid, occlusion (0 to 2) and pose"


@dataclass(frozen=True)
class WIDERImage:
    path: Path
    boxes: np.ndarray
    """``(faces, 4)``: x1, y1, x2, y2. Boxes with no area are left out."""
    invalid: np.ndarray
    occlusion: np.ndarray
    """An index into ``OCCLUSION_LEVELS`` for each face."""


def _face(row: Row) -> list[float]:
    values = row.numbers((10,), _FACE)
    if values[8] not in range(len(OCCLUSION_LEVELS)):
        raise row.error(_FACE)
    return values


def part_file(root: Path, part: str) -> Path:
    return root / "wider_face_split" / f"wider_face_{part}_bbx_gt.txt"


def read_widerface(root: Path, part: str) -> list[WIDERImage]:
    """Read ``"train"`` or ``"val"`` from ``wider_face_split/`` and ``WIDER_<part>/images/``."""
    require_folder(root)
    listing = part_file(root, part)
    images = []
    for title, rows in read_records(listing):
        faces = np.array([_face(row) for row in rows]).reshape(-1, 10)
        faces = faces[(faces[:, 2:4] > 0).all(1)]
        boxes = np.hstack([faces[:, :2], faces[:, :2] + faces[:, 2:4]])
        path = root / f"WIDER_{part}" / "images" / title.text.replace("\\", "/")
        images.append(WIDERImage(path, boxes, faces[:, 7] != 0, faces[:, 8].astype(int)))
    if not images:
        raise ValueError(f"{listing} lists no images: download it again")
    require_images((image.path for image in images), listing)
    return images
