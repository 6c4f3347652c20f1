"""FDDB's files: the ground-truth ellipses, and detections in the official format."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ensemble_plugins.io.faces.scored import check_scored, read_region
from ensemble_plugins.io.images import require_folder, require_images
from ensemble_plugins.io.rows import Row, read_records

_ELLIPSE = "major radius, minor radius, angle, centre x, centre y"


@dataclass(frozen=True)
class FDDBImage:
    name: str
    path: Path
    ellipses: np.ndarray
    """``(faces, 5)``: major radius, minor radius, angle in radians, centre x, centre y."""


def _name(row: Row) -> str:
    name = row.text.replace("\\", "/")
    return name[:-4] if name.lower().endswith(".jpg") else name


def fold_file(root: Path, fold: int) -> Path:
    return root / "FDDB-folds" / f"FDDB-fold-{fold:02d}-ellipseList.txt"


def read_folds(root: Path, folds: Iterable[int]) -> list[FDDBImage]:
    """Read folds from ``root``, which holds ``FDDB-folds/`` and ``originalPics/``."""
    require_folder(root)
    pictures = root if (root / "2002").is_dir() else root / "originalPics"
    images = []
    for fold in sorted(set(folds)):
        listing = fold_file(root, fold)
        found = []
        for title, rows in read_records(listing):
            values = np.array([read_region(row, (6,), f"{_ELLIPSE} and 1")[:5] for row in rows])
            name = _name(title)
            found.append(FDDBImage(name, pictures / f"{name}.jpg", values.reshape(-1, 5)))
        require_images((image.path for image in found), listing)
        images += found
    return images


def read_detections(sources: Iterable[Path]) -> dict[str, list[list[float]]]:
    """Read detection files, or folders of them. A row is a box or an ellipse, then a score."""
    detections: dict[str, list[list[float]]] = {}
    expected = f"x, y, width, height and a score, or {_ELLIPSE} and a score"
    files = [
        file
        for source in sources
        for file in (sorted(source.glob("[!.]*.[tT][xX][tT]")) if source.is_dir() else [source])
    ]
    check_scored(files)
    for file in files:
        for title, rows in read_records(file):
            if _name(title) in detections:
                raise title.error("each image once")
            detections[_name(title)] = [read_region(row, (5, 6), expected) for row in rows]
    return detections


def bounding_boxes(ellipses: np.ndarray) -> np.ndarray:
    """Return the tightest ``(x1, y1, x2, y2)`` around each ellipse, shape ``(faces, 4)``."""
    major, minor, angle, x, y = ellipses.T
    half_width = np.hypot(major * np.cos(angle), minor * np.sin(angle))
    half_height = np.hypot(major * np.sin(angle), minor * np.cos(angle))
    return np.stack([x - half_width, y - half_height, x + half_width, y + half_height], axis=1)
