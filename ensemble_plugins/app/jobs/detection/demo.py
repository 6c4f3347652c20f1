"""The demo's data: real faces on real photographs, both from scikit-image, in FDDB's layout."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

_SIDE, _IMAGES_PER_FOLD, _FACES_PER_FOLD = 96, 40, 10
_PHOTOGRAPHS = ("brick", "clock", "coins", "grass", "gravel", "moon", "page", "text")


def write_demo_data(folder: Path) -> None:
    """Write ten folds. No face appears in two of them."""
    from skimage import data

    random = np.random.default_rng(0)
    faces = (255 * data.lfw_subset()[:100]).astype(np.uint8)  # the other 100 are not faces
    photographs = [Image.fromarray(getattr(data, name)()) for name in _PHOTOGRAPHS]
    (folder / "FDDB-folds").mkdir(parents=True)
    (folder / "originalPics").mkdir()
    for fold, fold_faces in enumerate(faces.reshape(-1, _FACES_PER_FOLD, 25, 25), 1):
        lines = []
        for number in range(_IMAGES_PER_FOLD):
            photograph = photographs[random.integers(len(photographs))]
            left, top = (int(random.integers(side - _SIDE)) for side in photograph.size)
            image = photograph.crop((left, top, left + _SIDE, top + _SIDE))
            height = int(random.integers(28, 48))
            width = round(0.8 * height)
            x, y = (int(random.integers(_SIDE - side)) for side in (width, height))
            mask = Image.new("L", (width, height))
            ImageDraw.Draw(mask).ellipse((0, 0, width, height), fill=255)
            face = Image.fromarray(fold_faces[number % _FACES_PER_FOLD])
            image.paste(face.resize((width, height)), (x, y), mask)
            name = f"fold{fold:02d}_{number:02d}"
            image.save(folder / "originalPics" / f"{name}.jpg", quality=95)
            ellipse = height / 2, width / 2, math.pi / 2, x + width / 2, y + height / 2, 1
            lines += [name, "1", " ".join(map(str, ellipse))]
        listing = folder / "FDDB-folds" / f"FDDB-fold-{fold:02d}-ellipseList.txt"
        listing.write_text("\n".join(lines) + "\n")
