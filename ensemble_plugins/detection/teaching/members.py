"""Members of a backbone's channels, each of which must name the objects alone."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor, nn
from torchvision.ops import roi_align

from ensemble_plugins.core.partition import member_slices
from ensemble_plugins.core.split_head import naming_loss

_MAPS = 2


def box_means(maps: Tensor, boxes: Sequence[Tensor], size: Sequence[int]) -> Tensor:
    """Return a map's mean within each box, ``(boxes, channels)``, for images of this size."""
    scale = boxes[0].new_tensor([maps.shape[3] / size[1], maps.shape[2] / size[0]] * 2)
    return roi_align(maps.float(), [own * scale for own in boxes], 1, aligned=True).flatten(1)


class BoxMembers(nn.Module):
    """A classifier of the true boxes on each of the last two ``maps``, split into members."""

    def __init__(self, maps: Sequence[Tensor], classes: int, count: int) -> None:
        super().__init__()
        widths = [each.shape[1] for each in maps[-_MAPS:]]
        self.slices = [member_slices(width, [1] * min(count, width)) for width in widths]
        self.weights = nn.ParameterList(0.01 * torch.randn(classes, width) for width in widths)

    def forward(self, maps: Sequence[Tensor], samples: list[Any], size: Sequence[int]) -> Tensor:
        boxes = [get_box_tensor(sample.gt_instances.bboxes).float() for sample in samples]
        labels = torch.cat([sample.gt_instances.labels for sample in samples])
        terms = [
            naming_loss(F.cross_entropy, box_means(each, boxes, size), weight, slices, labels)
            for each, weight, slices in zip(maps[-_MAPS:], self.weights, self.slices, strict=True)
        ]
        return torch.stack(terms).mean()
