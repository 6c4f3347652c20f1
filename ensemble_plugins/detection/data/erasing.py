"""Hiding a part of each training object, in the pipeline or in a whole batch."""

from typing import Any

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.registry import MODELS, TRANSFORMS
from mmdet.structures.bbox import BaseBoxes, get_box_tensor
from torch import Tensor, nn

from ensemble_plugins.core.checks import check_choice, check_weight
from ensemble_plugins.detection.data.occluders import emptiest_place, part_of, part_slices

_MAX_DECOYS = 16


def _check_amounts(prob: float, share: tuple[float, float]) -> None:
    if not 0 <= prob <= 1:
        raise ValueError(f"prob must be from 0 to 1, got {prob!r}")
    if len(share) != 2 or not 0 < share[0] <= share[1] <= 1:
        raise ValueError(f"share must be two rising fractions above 0, got {share!r}")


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
        _check_amounts(prob, share)
        self.prob, self.share = prob, share

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        boxes, image = results["gt_bboxes"], results["img"].copy()
        for box in boxes.numpy() if isinstance(boxes, BaseBoxes) else boxes:
            if np.random.random() < self.prob:
                share = np.random.uniform(*self.share)
                erased = part_of(image, box, share, "inside", np.random.random(3))
                erased[:] = np.random.randint(256, size=erased.shape)
        return {**results, "img": image}


@MODELS.register_module()
class BatchOccluders(nn.Module):
    """Covers a random rectangle of each object, as one of a preprocessor's ``batch_augments``.

    Each sample gains ``occluded``, a mask of the covered pixels. Grid loss ignores covered blocks.

    Args:
        prob: the chance for each object.
        share: the least and the most of the box's area to cover.
        fill: ``"photo"`` for background of another image in the batch, or ``"noise"``, which is
            random erasing.
        decoys: how many patches of the same size go on the background, for each one on an object.
            They are meant to keep a detector from learning that a patch marks an object.
        min_side: objects with a shorter side, in pixels of the batch, are left whole.
    """

    def __init__(
        self,
        prob: float = 0.5,
        share: tuple[float, float] = (0.1, 0.5),
        fill: str = "photo",
        decoys: int = 2,
        min_side: float = 0,
    ) -> None:
        super().__init__()
        _check_amounts(prob, share)
        check_choice("fill", fill, ("photo", "noise"))
        check_weight("min_side", min_side)
        if decoys not in range(_MAX_DECOYS + 1):
            raise ValueError(f"decoys must be from 0 to {_MAX_DECOYS}, got {decoys!r}")
        self.prob, self.share, self.fill, self.decoys = prob, share, fill, int(decoys)
        self.min_side = min_side

    def forward(self, images: Tensor, samples: list[Any]) -> tuple[Tensor, list[Any]]:
        random = np.random.default_rng(np.random.randint(2**31))  # follows the run's seed
        boxes = [get_box_tensor(sample.gt_instances.bboxes).cpu().numpy() for sample in samples]
        covered, (low, high) = images.clone(), images.aminmax()

        def background(index: int, like: Tensor) -> tuple[slice, slice]:
            size = np.array(like.shape[:0:-1])
            bounds = np.maximum(samples[index].img_shape[1::-1], size)  # not the padding
            return emptiest_place(bounds, size, boxes[index], random)

        def cover(index: int, place: tuple[slice, slice]) -> Tensor:
            samples[index].occluded[place] = True
            part = covered[index, :, *place]
            if self.fill == "noise":
                return part.uniform_().mul_(high - low).add_(low)
            donor = (index + int(random.integers(1, max(2, len(samples))))) % len(samples)
            return part.copy_(images[donor, :, *background(donor, part)])

        for index, sample in enumerate(samples):
            sample.occluded = torch.zeros_like(images[0, 0], dtype=torch.bool)
            own = boxes[index]
            is_large = (own[:, 2:] - own[:, :2] >= self.min_side).all(1)
            for box in own[is_large & (random.random(len(own)) < self.prob)]:
                place = part_slices(box, random.uniform(*self.share), "inside", random.random(3))
                part = cover(index, place)
                for _ in range(self.decoys):
                    cover(index, background(index, part))
        return covered, samples


def occlusion_masks(samples: list[Any]) -> Tensor | None:
    """Return what :class:`BatchOccluders` covered, ``(images, 1, height, width)``, if it ran."""
    if "occluded" not in samples[0]:
        return None
    return torch.stack([sample.occluded for sample in samples])[:, None].float()
