"""The steps from a picture to a network's input, as bytes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor
from torchvision import transforms
from torchvision.transforms.v2 import functional

from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.core.sizes import (
    Size,
    as_size,
    check_crop_share,
    check_size,
    height_and_width,
)

Augment = str | Mapping[str, Any]
CROP_MODES = ("center", "squash")
_NAMES = ("none", "flip", "shift", "crop")
_CROP_SCALE, _CROP_RATIO = (0.4, 1.0), (3 / 4, 4 / 3)
_WORTH_SHRINKING = 1.5


@dataclass(frozen=True)
class Shrink:
    """Brings a picture down to the ``size`` that its smallest random crop needs."""

    size: Size
    squash: bool

    def __call__(self, image: Image.Image) -> Image.Image:
        height, width = height_and_width(self.size)
        if self.squash:
            return image.resize((width, height), Image.Resampling.BICUBIC)
        if (factor := min(image.height / height, image.width / width)) < _WORTH_SHRINKING:
            return image
        size = round(image.width / factor), round(image.height / factor)
        return image.resize(size, Image.Resampling.BICUBIC)


@dataclass(frozen=True)
class _CropAsTensor:
    """A random resized crop by torch, whose vector code is faster than Pillow's."""

    crop: Any

    def __call__(self, image: Image.Image) -> Tensor:
        crop = self.crop
        top, left, height, width = crop.get_params(image, crop.scale, crop.ratio)
        pixels = functional.pil_to_tensor(image.crop((left, top, left + width, top + height)))
        return functional.resize(pixels, crop.size, crop.interpolation)


def _quickened(steps: transforms.Compose) -> transforms.Compose:
    """Crop as a tensor where only flips follow. Other augmentations need a PIL image."""
    crop, *between, _ = steps.transforms
    flips = transforms.RandomHorizontalFlip, transforms.RandomVerticalFlip
    modes = transforms.InterpolationMode.BILINEAR, transforms.InterpolationMode.BICUBIC
    is_plain = hasattr(crop, "ratio") and crop.interpolation in modes
    if is_plain and all(isinstance(step, flips) for step in between):
        return transforms.Compose([_CropAsTensor(crop), *between])
    return steps


class Steps(NamedTuple):
    resize: Callable
    """The part that is the same in every epoch. Its ``repr`` holds all of its settings."""
    finish: Callable
    """The augmentation, and the conversion to a tensor."""
    least_side: int | None = None
    """The side down to which a JPEG may be decoded. Images that are scored are decoded whole."""


def image_steps(
    size: Size, crop_share: float, augment: Augment, interpolation: str, crop_mode: str
) -> Steps:
    from timm.data import create_transform, str_to_interp_mode  # which detection does without

    check_size("the image size", size)
    check_crop_share("crop_share", crop_share)
    sides = height, width = height_and_width(size)
    size, ratio = as_size(*sides), tuple(each * width / height for each in _CROP_RATIO)
    check_choice("crop_mode", crop_mode, CROP_MODES)
    shared = {"interpolation": interpolation, "normalize": False}

    def random_crops(least_area: float, finish: transforms.Compose) -> Steps:
        least = [math.ceil(side / math.sqrt(min(1, max(least_area, 0.01)))) for side in sides]
        return Steps(Shrink(least, crop_mode == "squash"), _quickened(finish), max(least))

    if isinstance(augment, Mapping):
        if unread := sorted(augment.keys() & {"re_prob", "mean", "std", "normalize"}):
            raise ValueError(f"augment works on bytes, where {unread[0]} has no effect: remove it")
        finish = create_transform(size, is_training=True, **{**shared, "ratio": ratio, **augment})
        return random_crops((augment.get("scale") or [0.08])[0], finish)  # timm's default
    check_choice("augment", augment, _NAMES)
    tested = create_transform(size, crop_pct=crop_share, crop_mode=crop_mode, **shared)
    *centre, to_bytes = tested.transforms
    flip, mode = transforms.RandomHorizontalFlip(), str_to_interp_mode(interpolation)
    if augment == "crop":
        crop = transforms.RandomResizedCrop(size, _CROP_SCALE, ratio, interpolation=mode)
        return random_crops(_CROP_SCALE[0], transforms.Compose([crop, flip, to_bytes]))
    if augment == "none":
        return Steps(transforms.Compose(centre), to_bytes)
    shift = [transforms.RandomCrop(size, padding=(width // 8, height // 8))] * (augment == "shift")
    finish = transforms.Compose([*shift, flip, to_bytes])
    return Steps(transforms.Compose(centre), finish, math.ceil(max(sides) / crop_share))
