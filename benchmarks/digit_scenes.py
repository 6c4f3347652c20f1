"""Write a COCO-format set with ten classes: scikit-learn's handwritten digits on photographs.

python benchmarks/digit_scenes.py OUT_DIR
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data
from sklearn.datasets import load_digits

SIDE, CELL = 128, 64
PHOTOGRAPHS = ("astronaut", "brick", "chelsea", "coffee", "coins", "grass", "gravel", "rocket")


def write_part(
    folder: Path, part: str, digits: np.ndarray, labels: np.ndarray, scenes: int
) -> None:
    """Ink one digit somewhere in each quarter of each scene."""
    random = np.random.default_rng(len(digits))
    photographs = [Image.fromarray(getattr(data, name)()).convert("RGB") for name in PHOTOGRAPHS]
    (folder / part).mkdir(parents=True)
    images, annotations = [], []
    for number in range(scenes):
        photograph = photographs[random.integers(len(photographs))]
        left, top = (int(random.integers(side - SIDE)) for side in photograph.size)
        scene = photograph.crop((left, top, left + SIDE, top + SIDE))
        for quarter in np.ndindex(SIDE // CELL, SIDE // CELL):
            index, size = random.integers(len(digits)), int(random.integers(28, 56))
            x, y = (CELL * cell + int(random.integers(CELL - size)) for cell in quarter)
            ink = Image.fromarray(digits[index]).resize((size, size))
            dark = np.asarray(scene.crop((x, y, x + size, y + size))).mean() < 128
            colour = random.integers(96, size=3) + 160 * dark
            scene.paste(tuple(colour.tolist()), (x, y), ink)
            label = {"image_id": number, "category_id": int(labels[index])}
            annotations.append({**label, "bbox": [x, y, size, size]})
        images.append({"id": number, "file_name": f"{number}.png"})
        scene.save(folder / part / f"{number}.png")
    categories = [{"id": digit, "name": str(digit)} for digit in range(10)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / f"{part}.json").write_text(json.dumps(content))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="OUT_DIR")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists: name a new folder")
    pixels, labels = load_digits(return_X_y=True)
    digits = (pixels * 255 / 16).astype(np.uint8).reshape(-1, 8, 8)
    write_part(folder, "train", digits[:1200], labels[:1200], scenes=400)
    write_part(folder, "test", digits[1200:], labels[1200:], scenes=150)


if __name__ == "__main__":
    main()
