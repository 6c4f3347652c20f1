"""Teachers that give feature maps, and the loss by which a student's maps learn from each kind."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ensemble_plugins.teachers.loading import Source, load_teacher
from ensemble_plugins.teachers.projections import standardised, teacher_loss
from ensemble_plugins.teachers.teacher import Teacher

_STRIDE = 16  # of the student's map that a vision transformer's patches are laid over
_ANY_SIDE = 4096  # keeps a vision transformer's position embedding as it was trained


def rgb_normalisation(preprocessor: Any) -> dict[str, list[float]]:
    """Return the mean and deviation of a detector's input, for RGB values from 0 to 1."""
    if not getattr(preprocessor, "_enable_normalize", False):
        return {"mean": [0.0] * 3, "std": [1 / 255] * 3}
    scales = {key: getattr(preprocessor, key).view(1, -1) / 255 for key in ("mean", "std")}
    return {key: in_rgb(values, preprocessor)[0].tolist() for key, values in scales.items()}


def in_rgb(images: Tensor, preprocessor: Any) -> Tensor:
    """Swap between RGB and a detector's order of channels. mmdet loads images as BGR."""
    return images if getattr(preprocessor, "_channel_conversion", False) else images.flip(1)


def _cells(maps: Tensor, shown: Tensor) -> Tensor:
    """Return ``(cells, channels)`` of the positions that show an image, and not its padding."""
    return maps.permute(0, 2, 3, 1)[shown].float()


def _resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    mode = "area" if maps.shape[2] > size[0] else "bilinear"
    return maps if maps.shape[2:] == size else F.interpolate(maps.float(), size, mode=mode)


def _covered(boxes: Sequence[Tensor], image: Sequence[int], size: Sequence[int]) -> Tensor:
    """Return how much of each cell lies in a box, ``(images, 1, rows, columns)``."""

    def along(own: Tensor, axis: int) -> Tensor:
        ends = own[:, 1 - axis :: 2].float() * (size[axis] / image[axis])
        inside = (ends[..., None] - torch.arange(size[axis], device=own.device)).clamp(0, 1)
        return inside[:, 1] - inside[:, 0]

    shares = [along(own, 0).T @ along(own, 1) for own in boxes]
    return torch.stack(shares)[:, None].clamp(max=1)


class TeacherMaps(nn.Module):
    """Returns a list of feature maps for RGB images."""

    weight: float
    """Of its loss, beside a detector's own."""
    knows_boxes: bool
    """A teacher that does not would keep its student from placing them, so its loss fades."""

    def student_maps(self, backbone: Sequence[Tensor], neck: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return those of the student's maps that learn from this teacher."""
        raise NotImplementedError

    def distance(self, predicted: Tensor, target: Tensor, objects: Tensor) -> Tensor:
        """Return the loss between two tensors of shape ``(cells, channels)``.

        ``objects`` is the share of each cell that lies in a box.
        """
        raise NotImplementedError

    @staticmethod
    def nearest(maps: Sequence[Tensor], own: Tensor) -> Tensor:
        return min(maps, key=lambda each: abs(each.shape[3] - own.shape[3]))

    def loss(
        self,
        predictions: Sequence[Tensor],
        maps: Sequence[Tensor],
        shown: Tensor,
        boxes: Sequence[Tensor],
    ) -> Tensor:
        """``shown`` is 1 on the images and 0 on their padding, ``(images, 1, height, width)``."""
        terms = []
        for predicted in predictions:
            size = predicted.shape[2:]
            cells = F.interpolate(shown, size)[:, 0] > 0
            target = _resized(self.nearest(maps, predicted), size)
            objects = _cells(_covered(boxes, shown.shape[2:], size), cells)[:, 0]
            terms.append(self.distance(_cells(predicted, cells), _cells(target, cells), objects))
        return self.weight * torch.stack(terms).mean()


class PatchMaps(TeacherMaps):
    """A timm model's last feature map, which teaches a backbone's last two."""

    weight, knows_boxes = 8.0, False

    def __init__(self, network: Any, size: Sequence[int] | None) -> None:
        from timm.layers import Format, PatchEmbed

        super().__init__()
        self.network, self.patch = network, None
        self.size = size if network.pretrained_cfg.get("fixed_input_size") else None
        embed: Any = getattr(network, "patch_embed", None)
        self.norm = "hiera" not in type(network).__module__  # which refuses to norm its maps
        # Swin's windows and EVA's rotary embedding suit only the size that they were built for.
        is_plain = hasattr(network, "dynamic_img_size") and hasattr(network, "num_prefix_tokens")
        has_fixed_rope = getattr(getattr(network, "rope", None), "feat_shape", None)
        if is_plain and not has_fixed_rope and type(embed) is PatchEmbed:
            # This is what timm's dynamic_img_size=True does, which only a constructor takes.
            network.dynamic_img_size, self.patch = True, embed.patch_size
            embed.strict_img_size, embed.flatten, embed.output_fmt = False, False, Format.NHWC

    def forward(self, images: Tensor) -> list[Tensor]:
        size = self.size
        if self.patch:
            sides = zip(images.shape[2:], self.patch, strict=True)
            size = [-(-side // _STRIDE) * patch for side, patch in sides]
        if size:
            images = F.interpolate(images.float(), size, mode="bilinear")
        return self.network.forward_intermediates(
            images, indices=1, norm=self.norm, intermediates_only=True
        )

    def student_maps(self, backbone: Sequence[Tensor], neck: Sequence[Tensor]) -> Sequence[Tensor]:
        return [standardised(each, floor=0.01) for each in backbone[-2:]]

    def distance(self, predicted: Tensor, target: Tensor, objects: Tensor) -> Tensor:
        """1 minus the cosine. The boxes count as much as the whole image, however small."""
        weights = 1 / len(objects) + objects / objects.sum().clamp(min=1)
        return teacher_loss([predicted], [target], weights)


class NeckMaps(TeacherMaps):
    """A trained detector's neck, which teaches the student's by correlation (PKD, Cao et al.)."""

    weight, knows_boxes = 4.0, True

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> list[Tensor]:
        return list(self.detector.extract_feat(in_rgb(images, self.detector.data_preprocessor)))

    def student_maps(self, backbone: Sequence[Tensor], neck: Sequence[Tensor]) -> Sequence[Tensor]:
        return neck

    def distance(self, predicted: Tensor, target: Tensor, objects: Tensor) -> Tensor:
        """1 minus each channel's correlation, which is half the squared error of its z-scores."""
        ours, theirs = (each - each.mean(0) for each in (predicted, target))
        return 1 - F.cosine_similarity(ours, theirs, dim=0, eps=1e-4).mean()


def detector_teacher(detector: Any, name: str) -> Teacher:
    if not hasattr(detector, "backbone"):
        raise ValueError(f"{name} has no backbone, so it cannot teach: give another detector")
    normalisation = rgb_normalisation(detector.data_preprocessor)
    return Teacher(NeckMaps(detector), normalisation, name=name, gives_maps=True)


def load_maps(source: Source) -> Teacher:
    """Return a teacher whose network is a :class:`TeacherMaps`."""
    if (teacher := load_teacher(source, _ANY_SIDE, of_maps=True)).gives_maps:
        return teacher
    if not hasattr(teacher.network, "forward_intermediates"):
        raise ValueError(
            f"{teacher.name} gives no feature map, so it cannot teach a detector: give a trained "
            "detector, or a timm model such as vit_small_patch14_dinov2.lvd142m"
        )
    return Teacher(
        PatchMaps(teacher.network, teacher.size), teacher.normalisation, name=teacher.name
    )
