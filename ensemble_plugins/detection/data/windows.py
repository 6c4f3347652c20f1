"""Training on windows of photos that are far larger than their objects."""

from typing import Any

import numpy as np
from mmdet.datasets.transforms import RandomCrop
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import get_box_tensor

_ANYWHERE = 0.2  # the share of the windows that are not placed on an object


@TRANSFORMS.register_module()
class ObjectWindow(RandomCrop):
    """Cuts out a square, usually one that holds an object. It follows ``LoadAnnotations``.

    Args:
        share: the square's side, as a fraction of the photo's longer side.
    """

    def __init__(self, share: float) -> None:
        if not 0 < share <= 1:
            raise ValueError(f"share must be above 0 and at most 1, got {share!r}")
        super().__init__((1, 1))
        self.share, self.corner = share, np.zeros(2, int)

    def _rand_offset(self, margin: tuple[int, int]) -> tuple[int, int]:
        top, left = np.clip(self.corner, 0, margin).tolist()
        return top, left

    def transform(self, results: dict[str, Any]) -> Any:
        shape = np.array(results["img"].shape[:2])
        side = max(1, round(self.share * shape.max()))
        boxes = np.asarray(get_box_tensor(results["gt_bboxes"]))[~results["gt_ignore_flags"]]
        self.corner = np.random.randint(np.maximum(shape - side, 0) + 1)
        if len(boxes) and np.random.rand() >= _ANYWHERE:
            centre = boxes[np.random.randint(len(boxes))].reshape(2, 2).mean(0)[::-1]
            self.corner = (centre - side * np.random.uniform(0.1, 0.9, 2)).astype(int)
        return self._crop_data(results, (side, side), allow_negative_crop=True)
