import json
from pathlib import Path

import numpy as np
import pytest

import ensemble_plugins.detection  # noqa: F401 - on mmcv-lite, mmdet imports only after it

RUN_ONNX = """
import json, sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
for file in sys.argv[2:]:
    print(json.dumps([each.tolist() for each in session.run(None, {"image": numpy.load(file)})]))
"""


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
