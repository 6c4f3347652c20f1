"""Made-up photos of 4000 x 3000 with objects of 16 px: python benchmarks/small_objects.py DIR."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from skimage import data

WIDTH, HEIGHT, SIDE, OBJECTS = 4000, 3000, 16, 20
CLASSES = "disc", "square", "ring"
PARTS = {"train": 40, "val": 4, "test": 8}


def write_photo(path: Path, random: np.random.Generator) -> None:
    """Draw shapes of any colour on an enlarged part of one of scikit-image's photographs."""
    source = [data.astronaut, data.coffee, data.chelsea, data.rocket][random.integers(4)]()
    left, top = random.integers(0, [source.shape[1] - 320, source.shape[0] - 240]).tolist()
    photo = Image.fromarray(source).resize((WIDTH, HEIGHT), box=(left, top, left + 320, top + 240))
    pen, rows = ImageDraw.Draw(photo), []
    for x, y in random.integers(0, [WIDTH - SIDE, HEIGHT - SIDE], (OBJECTS, 2)).tolist():
        label, colour = random.integers(len(CLASSES)), tuple(random.integers(256, size=3).tolist())
        draw = pen.rectangle if CLASSES[label] == "square" else pen.ellipse
        fill = None if CLASSES[label] == "ring" else colour
        draw((x, y, x + SIDE - 1, y + SIDE - 1), fill, colour, width=3)
        box = np.array([x + SIDE / 2, y + SIDE / 2, SIDE, SIDE]) / ([WIDTH, HEIGHT] * 2)
        rows.append(" ".join(map(str, [label, *box.tolist()])))
    photo.save(path, quality=90)
    path.with_suffix(".txt").write_text("\n".join(rows), "utf-8")


def main(root: Path) -> None:
    random = np.random.default_rng(0)
    root.mkdir(parents=True)
    (root / "classes.txt").write_text("\n".join(CLASSES), "utf-8")
    for part, count in PARTS.items():
        (root / part).mkdir()
        for number in range(count):
            write_photo(root / part / f"{number}.jpg", random)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
