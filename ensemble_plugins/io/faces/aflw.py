"""AFLW's faces and poses, from its SQLite file."""

import math
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from ensemble_plugins.io.databases import address
from ensemble_plugins.io.images import require_folder, require_images

_FACES = """
SELECT filepath, Faces.face_id, ra, rb, theta, FaceEllipse.x, FaceEllipse.y, yaw
FROM Faces
JOIN FaceImages ON FaceImages.file_id = Faces.file_id
JOIN FaceEllipse ON FaceEllipse.face_id = Faces.face_id
LEFT JOIN FacePose ON FacePose.face_id = Faces.face_id
GROUP BY Faces.face_id ORDER BY filepath, Faces.face_id
"""


@dataclass(frozen=True)
class AFLWImage:
    path: Path
    ellipses: np.ndarray
    """``(faces, 5)``, as in FDDB: major radius, minor radius, angle, centre x, centre y."""
    yaws: np.ndarray
    """``(faces,)`` in radians, or NaN for a face with no pose."""


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def read_aflw(root: Path) -> list[AFLWImage]:
    """Read the folder that holds ``aflw.sqlite`` and ``flickr/``, or the one above it."""
    require_folder(root)
    root = root / "data" if (root / "data/aflw.sqlite").is_file() else root
    file = root / "aflw.sqlite"
    if not file.is_file():
        raise FileNotFoundError(f"no file at {file}: give the folder that holds it and flickr/")
    try:
        with closing(sqlite3.connect(address(file.resolve(), "ro"), uri=True)) as database:
            rows = database.execute(_FACES).fetchall()
    except sqlite3.Error as error:
        raise ValueError(f"{file} is not AFLW's database ({error}): download it again") from None
    for name, face, *ellipse, yaw in rows:
        if not isinstance(name, str) or not all(map(_is_number, [*ellipse, yaw or 0])):
            found = (name, *ellipse, yaw)
            raise ValueError(f"{file}, face {face}: expected a path and numbers, found {found}")
        if min(ellipse[:2]) < 0:
            raise ValueError(f"{file}, face {face}: expected radii, found {ellipse[:2]}")
    images = []
    for name, faces in groupby(rows, key=lambda row: row[0]):
        values = np.array([face[2:] for face in faces], float)
        images.append(AFLWImage(root / "flickr" / name, values[:, :5], values[:, 5]))
    require_images((image.path for image in images), file)
    return images
