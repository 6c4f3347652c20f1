"""One frozen network, and the input that it expects."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ensemble_plugins.core.diversity import at_least_float32


@dataclass
class Teacher:
    network: Any
    normalisation: Mapping[str, Any]
    """Its ``mean`` and ``std``. Without them it takes the student's images as they are."""
    size: tuple[int, int] | None = None
    name: str = ""
    classes: list[str] = field(default_factory=list)
    """The names of its outputs, if it is a trained classifier that knows them."""

    def __post_init__(self) -> None:
        self.network.requires_grad_(False).eval()

    def adapt(self, images: Tensor, normalisation: Mapping[str, Any]) -> Tensor:
        """Return images that have ``normalisation`` as this network expects them."""
        scales = [
            [list(given.get(key, ())) for key in ("mean", "std")]
            for given in (normalisation, self.normalisation)
        ]
        if scales[0] != scales[1] and all(scales[0] + scales[1]):
            # Without non_blocking, a copy from the host would wait for the device.
            ours, theirs = (
                torch.tensor(s).to(images, non_blocking=True)[..., None, None] for s in scales
            )
            images = (images * ours[1] + ours[0] - theirs[0]) / theirs[1]
        if self.size and self.size != images.shape[2:]:
            resized = F.interpolate(images.float(), self.size, mode="bicubic", antialias=True)
            images = resized.to(images)
        return images

    def _beside(self, images: Tensor) -> nn.Module:
        first = next(self.network.parameters(), images)
        if (first.device, first.dtype) != (images.device, images.dtype):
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

    @property
    def width(self) -> int:
        like = next(self.network.parameters(), torch.empty(0))
        channels = self.normalisation.get("input_size", (3,))[0]
        return self.vectors(like.new_zeros(1, channels, *(self.size or (224, 224)))).shape[1]
