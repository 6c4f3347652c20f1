"""Images without boxes, which only the teachers can label."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform, Compose
from mmdet.registry import TRANSFORMS

from ensemble_plugins.detection.data.dataset import load_image, naming_shape
from ensemble_plugins.io.images import Levels, expand_images


@TRANSFORMS.register_module()
class AddUnlabelled(BaseTransform):
    """Attaches a random unlabelled image to each sample, for a ``TaughtDetector``.

    It goes after ``PackDetInputs``. An epoch keeps its length and all of its labelled images.

    Args:
        folder: where the images lie.
        scale: the size at which the detector is tested. Images are scaled to about that size and
            cropped.
        leave_out: the paths of images in the folder that must not be used.
        digest: describes the images' content, so that a run is not resumed on other ones.
        levels: black and white in images of more than 8 bits. Our data sets pass on their own.
    """

    def __init__(
        self,
        folder: str,
        scale: Sequence[int],
        leave_out: Sequence[str] = (),
        digest: str = "",
        levels: Levels = None,
    ) -> None:
        self.levels = levels
        unwanted = {Path(folder, name) for name in leave_out}
        self.paths = [path for path in expand_images([Path(folder)]) if path not in unwanted]
        if not self.paths:
            raise ValueError(f"every image in {folder} is held out: give other unlabelled images")
        resize = {"scale": tuple(scale), "ratio_range": (0.7, 1.2), "keep_ratio": True}
        crop = {"crop_size": (round(0.8 * min(scale)),) * 2, "allow_negative_crop": True}
        self.steps = Compose(
            [
                {"type": "RandomResize", "resize_type": "mmdet.Resize", **resize},
                {"type": "mmdet.RandomCrop", **crop},
                {"type": "mmdet.RandomFlip", "prob": 0.5},
                {"type": "mmdet.PackDetInputs", "meta_keys": ()},
            ]
        )

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        path = self.paths[np.random.randint(len(self.paths))]
        record = load_image({"img_path": str(path)}, self.levels)
        with naming_shape(path, *record["ori_shape"][::-1]):
            results["data_samples"].unlabelled = self.steps(record)["inputs"]
        return results
