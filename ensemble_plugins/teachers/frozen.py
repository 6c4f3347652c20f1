"""Frozen networks, each shown the student's images in its own normalisation and size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ensemble_plugins.core.checks import check_count
from ensemble_plugins.core.diversity import at_least_float32


@dataclass
class Teacher:
    network: nn.Module
    normalisation: dict[str, Any]
    """Its ``mean`` and ``std``. Without them it takes the student's."""
    size: tuple[int, int] | None = None

    def adapt(self, images: Tensor, normalisation: dict[str, Any]) -> Tensor:
        """Return images that have ``normalisation`` as this network expects them."""
        scales = [
            [given.get(k) for k in ("mean", "std")] for given in (normalisation, self.normalisation)
        ]
        if scales[0] != scales[1] and all(scales[0] + scales[1]):
            ours, theirs = (images.new_tensor(scale)[..., None, None] for scale in scales)
            images = (images * ours[1] + ours[0] - theirs[0]) / theirs[1]
        if self.size and self.size != images.shape[2:]:
            resized = F.interpolate(images.float(), self.size, mode="bicubic", antialias=True)
            images = resized.to(images)
        return images


class Teachers:
    """No module, so they stay out of the student's weights, and in evaluation mode."""

    def __init__(self, teachers: Sequence[Teacher], normalisation: dict[str, Any]) -> None:
        check_count("the number of teachers", len(teachers))
        self.teachers, self.normalisation = list(teachers), normalisation
        for teacher in teachers:
            teacher.network.requires_grad_(False).eval()

    def __deepcopy__(self, memo: dict[int, object]) -> "Teachers":
        return self  # a moving average of the student needs none of its own

    @torch.no_grad()
    def __call__(self, images: Tensor) -> list[Tensor]:
        return [
            at_least_float32(each.network.to(images.device)(each.adapt(images, self.normalisation)))
            for each in self.teachers
        ]
