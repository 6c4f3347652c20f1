"""One frozen network, and the input that it expects."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ensemble_plugins.core.diversity import at_least_float32

_LUMA = (0.299, 0.587, 0.114)  # as in Pillow's conversion to grey


def _scales(normalisation: Mapping[str, Any], channels: int) -> list[list[float]]:
    """Return the means and deviations. For other channels they are averaged, as timm does."""
    given = [list(normalisation.get(key, ())) for key in ("mean", "std")]
    return [each if len(each) in (0, channels) else [fmean(each)] * channels for each in given]


def _beside_images(values: Any, images: Tensor) -> Tensor:
    # Without non_blocking, a copy from the host would wait for the device.
    return torch.tensor(values).to(images, non_blocking=True)[..., None, None]


@dataclass
class Teacher:
    network: Any
    normalisation: Mapping[str, Any]
    """Its ``mean`` and ``std``. Without them it takes the student's images as they are."""
    size: tuple[int, int] | None = None
    name: str = ""
    classes: list[str] = field(default_factory=list)
    """The names of its outputs, if it is a trained classifier that knows them."""

    is_file: bool = False
    gives_maps: bool = False
    """Whether it is a detector, whose network returns feature maps and no vector."""

    def __post_init__(self) -> None:
        self.network.requires_grad_(False).eval()

    def may_know(self, classes: int) -> bool:
        """Whether it may have trained on data with so many classes, for all that it says."""
        if hasattr(self.network, "num_classes"):
            return self.network.num_classes == classes
        return self.is_file

    @property
    def device(self) -> torch.device:
        return getattr(self._weight(), "device", torch.device("cpu"))

    @cached_property
    def channels(self) -> int | None:
        """How many its images have, if the network or its normalisation shows that."""
        if hasattr(self.network, "pretrained_cfg"):
            from timm.models import get_model_input_config

            return get_model_input_config(self.network)["input_size"][0]
        if stated := self.normalisation.get("input_size"):
            return stated[0]
        stems = (each.in_channels for each in self.network.modules() if isinstance(each, nn.Conv2d))
        if (first := next(stems, None)) in (1, 3):
            return first
        return len(self.normalisation.get("mean", ())) or None

    def _recoloured(self, pixels: Tensor) -> Tensor:
        if self.channels in (None, given := pixels.shape[1]):
            return pixels
        if given == 1:
            return pixels.expand(-1, self.channels or 1, -1, -1)
        if (given, self.channels) == (3, 1):
            return (pixels * _beside_images(_LUMA, pixels)).sum(1, keepdim=True)
        raise ValueError(
            f"the teacher {self.name} takes {self.channels} channels, and the images have "
            f"{given}: give a teacher that was trained on such images"
        )

    def adapt(self, images: Tensor, normalisation: Mapping[str, Any]) -> Tensor:
        """Return images that have ``normalisation`` as this network expects them."""
        given, wanted = images.shape[1], self.channels or images.shape[1]
        scales = _scales(normalisation, given), _scales(self.normalisation, wanted)
        if scales[0] != scales[1] and all(scales[0] + scales[1]):
            ours, theirs = (_beside_images(each, images) for each in scales)
            images = (self._recoloured(images * ours[1] + ours[0]) - theirs[0]) / theirs[1]
        images = self._recoloured(images)
        if self.size and self.size != images.shape[2:]:
            resized = F.interpolate(images.float(), self.size, mode="bicubic", antialias=True)
            images = resized.to(images)
        return images

    def _weight(self) -> Tensor | None:
        """Return a tensor of the network, of floats if it can. An export may have only buffers."""
        floats = filter(
            torch.is_floating_point, chain(self.network.parameters(), self.network.buffers())
        )
        return next(chain(floats, self.network.buffers()), None)

    def _beside(self, images: Tensor) -> nn.Module:
        own = self._weight()
        if own is not None and (own.device, own.dtype) != (images.device, images.dtype):
            self.network.to(images.device, images.dtype)
        return self.network.eval()

    @torch.no_grad()
    def outputs(self, images: Tensor) -> Tensor:
        """Return what the network itself does, for images that are adapted to it."""
        return at_least_float32(self._beside(images)(images))

    @torch.no_grad()
    def vectors(self, images: Tensor, *, with_logits: bool = False) -> Tensor:
        """Return ``(batch, width)``: a timm model's pooled features, or another module's output.

        ``with_logits`` appends a classifier's logits.
        """
        network: Any = self._beside(images)
        if not hasattr(network, "forward_head"):
            return self.outputs(images).flatten(1)
        maps = network.forward_features(images)
        parts = [network.forward_head(maps, pre_logits=True)]
        parts += [network.forward_head(maps)] if with_logits else []
        return at_least_float32(torch.cat([part.flatten(1) for part in parts], dim=1))

    @cached_property
    def width(self) -> int:
        own, shape = self._weight(), (1, self.channels or 3, *(self.size or (224, 224)))
        like = own if own is not None and own.is_floating_point() else torch.empty(0)
        return self.vectors(like.new_zeros(shape)).shape[1]
