"""COFW's test faces, each with the share of its landmarks that is hidden."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ensemble_plugins.io.boxes.records import check_inside

_LANDMARKS = 29


@dataclass(frozen=True)
class COFWFace:
    image: np.ndarray
    """``(height, width, 3)``, RGB."""
    box: np.ndarray
    """x1, y1, x2, y2."""
    hidden: float


def read_cofw(path: Path) -> list[COFWFace]:
    """Read ``COFW_test_color.mat`` or ``COFW_test.mat``, which hold the images too."""
    import h5py

    if not path.is_file():
        raise FileNotFoundError(f"no file at {path}: give COFW_test_color.mat")
    try:
        # MATLAB 7.3 files are HDF5, with the order of every array's axes reversed.
        with h5py.File(path) as file:
            images = [np.atleast_3d(file[cell][()].T) for cell in file["IsT"][()].ravel()]
            boxes, landmarks = (file[name][()].T.astype(float) for name in ("bboxesT", "phisT"))
        if not (boxes[:, 2:] >= 0).all():
            raise ValueError("a box has a negative size")
        corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) - 1  # counted from 1
        hidden = landmarks.reshape(len(images), 3, _LANDMARKS)[:, 2].mean(1)  # x, y, then hidden
        faces = [
            COFWFace(np.broadcast_to(image, (*image.shape[:2], 3)), box, share)
            for image, box, share in zip(images, corners, hidden.tolist(), strict=True)
        ]
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not COFW's test file, with IsT, bboxesT and phisT ({error}): "
            "download it again"
        ) from None
    sizes = [(face.image.shape[1], face.image.shape[0]) for face in faces]
    check_inside([path] * len(faces), [face.box[None] for face in faces], sizes)
    return faces
