"""Augmented views that stand in for the further photos that a catalogue lacks."""

import random
from collections import Counter

from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

from ensemble_plugins.io.labels.samples import Sample

_VIEWS = 4  # with the photo, as many images as the sampler takes of one class
_MOST_VIEWS, _ENOUGH_IMAGES = 19, 2000


def with_views(samples: list[Sample], *, trains: bool) -> list[Sample]:
    """Repeat the sample of each class that has one, where real pairs are too rare to work with.

    Training needs that once most classes have one photo, and scoring only if all do. A repeat is
    searched for, and its photo is what it should find.
    """
    counts = Counter(sample.label for sample in samples)
    alone = [sample for sample in samples if counts[sample.label] == 1]
    if not (2 * len(alone) > len(counts) if trains else len(alone) == len(counts) > 0):
        return samples
    views = min(_MOST_VIEWS, max(_VIEWS, _ENOUGH_IMAGES // len(counts))) if trains else _VIEWS
    photos = samples if trains else [sample._replace(query=False) for sample in samples]
    return photos + [s._replace(gallery=False, camera="") for s in alone for _ in range(views)]


def view_of(image: Tensor, seed: int) -> Tensor:
    """Return a ``(3, height, width)`` image of bytes from another distance, angle and light.

    Hue and handedness stay, since they may be all that tells two products apart.
    """
    draw, size = random.Random(seed), min(image.shape[1:])
    image = F.affine(
        image,
        angle=draw.uniform(-20, 20),
        translate=[side * draw.uniform(-0.12, 0.12) for side in reversed(image.shape[1:])],
        scale=2 ** draw.uniform(-0.5, 0.7),
        shear=[draw.uniform(-10, 10) for _ in range(2)],
        interpolation=InterpolationMode.BILINEAR,
        fill=[draw.uniform(0, 255) for _ in range(3)],
    )
    for adjust in (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation):
        image = adjust(image, draw.uniform(0.7, 1.3))
    return F.gaussian_blur(image, [3, 3], [draw.uniform(0.1, 1.5)] * 2) if size > 2 else image
