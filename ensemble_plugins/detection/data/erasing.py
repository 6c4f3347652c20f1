"""Random erasing inside objects' boxes: the augmentation that rivals grid loss."""

from typing import Any

import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import BaseBoxes

from ensemble_plugins.detection.data.occluders import part_of


@TRANSFORMS.register_module()
class RandomObjectErasing(BaseTransform):
    """Fills a random rectangle of each object with noise, and leaves its box as it is.

    This is the object-aware form of Zhong and others. mmdet's ``RandomErasing`` sizes and places
    its rectangles by the image, so they seldom hide a part of an object.

    Args:
        prob: the chance for each object.
        share: the least and the most of the box's area to erase.
    """

    def __init__(self, prob: float = 0.5, share: tuple[float, float] = (0.1, 0.5)) -> None:
        if not 0 <= prob <= 1:
            raise ValueError(f"prob must be from 0 to 1, got {prob!r}")
        if len(share) != 2 or not 0 < share[0] <= share[1] <= 1:
            raise ValueError(f"share must be two rising fractions above 0, got {share!r}")
        self.prob, self.share = prob, share

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        boxes, image = results["gt_bboxes"], results["img"].copy()
        for box in boxes.numpy() if isinstance(boxes, BaseBoxes) else boxes:
            if np.random.random() < self.prob:
                share = np.random.uniform(*self.share)
                erased = part_of(image, box, share, "inside", np.random.random(3))
                erased[:] = np.random.randint(256, size=erased.shape)
        return {**results, "img": image}
