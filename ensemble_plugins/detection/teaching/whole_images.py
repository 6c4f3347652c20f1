"""A teacher's map of each whole image, made once and then cut to every augmented view of it."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.structures.bbox import HorizontalBoxes, get_box_tensor
from torch import Tensor
from torchvision.transforms.functional import to_tensor

from ensemble_plugins.detection.teaching.config import TRACE_KEYS
from ensemble_plugins.io.images import read_image
from ensemble_plugins.teachers.teacher import Teacher

_MOST_BYTES = 2**31
_STRIDE = 8  # of the finest map that a student usually has
_SIDE_STEP = 32  # sides that a teacher's last map covers exactly
_UNSCALED = {"mean": [0.0] * 3, "std": [1.0] * 3}
# Coordinates are float64 here, because autocast would round float32 ones to several pixels.


def is_traced(sample: Any) -> bool:
    """Whether the sample's ``homography_matrix`` is all that moved its image.

    Mosaic, MixUp and some other steps do not record what they do. They show in the boxes, which
    then lie elsewhere than the matrix puts the annotated ones.
    """
    if not all(key in sample for key in TRACE_KEYS) or not sample.instances:
        return False
    expected = HorizontalBoxes([each["bbox"] for each in sample.instances], torch.float64)
    expected.project_(sample.homography_matrix)
    expected.clip_(sample.img_shape)
    boxes = get_box_tensor(sample.gt_instances.bboxes).cpu().double()
    if not len(boxes):
        return False
    return bool(torch.cdist(boxes, expected.tensor, p=torch.inf).amin(1).max() <= 1)


def _places(sample: Any, size: tuple[int, ...]) -> Tensor:
    """Return where each cell of a view lies in its image, from -1 to 1: ``(rows, columns, 2)``."""
    cells = [-(-side // _STRIDE) for side in size]
    centres = ((torch.arange(n) + 0.5) * side / n for n, side in zip(cells, size, strict=True))
    ys, xs = torch.meshgrid(*centres, indexing="ij")
    points = torch.stack([xs, ys, torch.ones_like(xs)], -1).double()
    points = points @ torch.tensor(sample.homography_matrix).double().inverse().T
    pixels = points[..., :2] / points[..., 2:]
    return (2 * pixels / torch.tensor(sample.ori_shape[1::-1]) - 1).float()


class WholeImages:
    """Keeps a teacher's map of each image that it meets, until they fill 2 GiB.

    Args:
        teacher: one whose network gives a single map.
        side: the longer side at which it sees an image.
    """

    def __init__(self, teacher: Teacher, side: int) -> None:
        self.teacher, self.side = teacher, side
        self.maps: dict[str, Tensor] = {}
        self.bytes = 0

    def __deepcopy__(self, memo: dict[int, object]) -> "WholeImages":
        return self  # a moving average of the student needs none of its own

    def can_recall(self, sample: Any) -> bool:
        if not is_traced(sample):
            return False
        has_room = self.bytes < _MOST_BYTES
        return sample.img_path in self.maps or (has_room and Path(sample.img_path).is_file())

    @torch.no_grad()
    def _whole(self, sample: Any, device: torch.device) -> Tensor:
        if (path := sample.img_path) not in self.maps:
            image = read_image(Path(path), sample.get("levels"), self.side)
            steps = self.side / max(image.size) / _SIDE_STEP
            width, height = (_SIDE_STEP * max(1, round(steps * side)) for side in image.size)
            pixels = to_tensor(image.resize((width, height)))[None].to(device)
            (maps,) = self.teacher.network.to(device)(self.teacher.adapt(pixels, _UNSCALED))
            self.maps[path] = maps.to("cpu", torch.bfloat16)
            self.bytes += self.maps[path].nbytes
        return self.maps[path].to(device, non_blocking=True).float()

    def recall(self, samples: list[Any], images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the maps of these views, and which of their cells lie within the whole image."""
        device, size = images.device, images.shape[2:]
        places = torch.stack([_places(sample, size) for sample in samples]).to(device)
        maps = [
            F.grid_sample(self._whole(sample, device), own[None], "bilinear", "border", False)
            for sample, own in zip(samples, places, strict=True)
        ]
        return torch.cat(maps), places.abs().amax(-1)[:, None] <= 1
