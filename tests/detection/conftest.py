import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ensemble_plugins.detection  # noqa: F401 - on mmcv-lite, mmdet imports only after it

RUN_ONNX = """
import json, sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
for file in sys.argv[2:]:
    print(json.dumps([each.tolist() for each in session.run(None, {"image": numpy.load(file)})]))
"""


@pytest.fixture(scope="session")
def photo():
    """Return a picture of smooth noise, in which no two places look alike."""

    def draw(width, height, seed=0):
        noise = np.random.default_rng(seed).integers(256, size=(20, 20, 3), dtype=np.uint8)
        return Image.fromarray(noise).resize((width, height))

    return draw


@pytest.fixture(scope="session")
def save_turned():
    """Save a picture on its side, with the EXIF tag that turns it upright again."""

    def save(picture, path):
        exif = Image.Exif()
        exif[0x0112] = 6
        picture.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)

    return save


@pytest.fixture(scope="session")
def run_onnx(python):
    """Return the boxes, scores and labels of each picture, from onnxruntime and NumPy alone."""

    def run(model, pictures):
        files = [Path(model).with_name(f"{number}.npy") for number in range(len(pictures))]
        for file, picture in zip(files, pictures, strict=True):
            np.save(file, np.asarray(picture))
        absent = "ensemble_plugins", "torch", "mmdet", "mmcv", "cv2", "onnx", "PIL"
        done = python(RUN_ONNX, model, *files, without=absent)
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run
