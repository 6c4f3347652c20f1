"""Grid loss on an auxiliary template, whose blocks are aligned to the parts of each object."""

from typing import Any, NamedTuple

import torch
from mmdet.models.detectors import SingleStageDetector
from mmdet.registry import MODELS
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor, nn
from torchvision.ops import box_iou, roi_align

from ensemble_plugins.core.checks import check_count, check_weight
from ensemble_plugins.core.grid import margin_loss, pool_blocks
from ensemble_plugins.detection.data.erasing import occlusion_masks
from ensemble_plugins.detection.heads.grid import COVERED

_CELLS = 2  # along a block's side
_PIXELS = 16  # along a masked block's side
_WIDTH = 64
_BACKGROUND_IOU = 0.2


class _Regions(NamedTuple):
    boxes: Tensor
    """The image's number, then the corners."""
    labels: Tensor
    """-1 for background."""


def _aligned(maps: Tensor, boxes: Tensor, size: int, image_width: int) -> Tensor:
    with torch.autocast(maps.device.type, enabled=False):
        return roi_align(maps.float(), boxes, size, maps.shape[3] / image_width, 2, aligned=True)


class PartTemplates(nn.Module):
    """One template for each class, laid over the object's box on a map of the backbone.

    Args:
        channels: the width of that map.
        classes: how many there are.
        level: the map's place among the backbone's outputs.
        weight: the weight of the loss.
        blocks: how many lie along each side of a box.
        masked: cut each block's part from the image, and run the backbone on that alone.
        regions: the most objects, and the most background boxes, to take from a batch.
    """

    def __init__(
        self,
        channels: int,
        classes: int,
        level: int,
        *,
        weight: float = 1.0,
        blocks: int = 3,
        masked: bool = False,
        regions: int = 16,
    ) -> None:
        super().__init__()
        check_weight("weight", weight)
        check_count("blocks", blocks, 16)
        check_count("regions", regions)
        self.level, self.weight_of_loss, self.blocks = level, weight, blocks
        self.masked, self.regions = masked, regions
        # Each cell is normalised alone, so that no block learns of another through the statistics.
        self.cell = nn.Sequential(nn.Linear(channels, _WIDTH), nn.LayerNorm(_WIDTH), nn.ReLU())
        side = blocks * _CELLS
        self.templates = nn.Parameter(0.01 / blocks * torch.randn(classes, side, side, _WIDTH))
        self.biases = nn.Parameter(torch.zeros(classes))
        self.offsets = nn.Parameter(torch.zeros(classes, blocks**2))

    def _choose(self, images: Tensor, samples: list[Any]) -> _Regions:
        """Draw objects, and boxes of their sizes that were moved off every object."""
        objects: list[Tensor] = []
        background: list[Tensor] = []
        labels = [sample.gt_instances.labels for sample in samples]
        bounds = images.new_tensor(images.shape[:1:-1], dtype=torch.float32)
        for index, sample in enumerate(samples):
            boxes = get_box_tensor(sample.gt_instances.bboxes)
            starts, ends = boxes.repeat(4, 1).chunk(2, 1)
            sizes = ends - starts
            starts = (starts + sizes * torch.randn_like(sizes)).clamp(min=0).minimum(bounds - sizes)
            moved = torch.cat([starts, starts + sizes], 1)
            moved = moved[(box_iou(moved, boxes) < _BACKGROUND_IOU).all(1)]
            objects.append(nn.functional.pad(boxes, (1, 0), value=index))
            background.append(nn.functional.pad(moved, (1, 0), value=index))
        kept, others = (
            torch.randperm(sum(map(len, found)), device=images.device)[: self.regions]
            for found in (objects, background)
        )
        boxes = torch.cat([torch.cat(objects)[kept], torch.cat(background)[others]])
        return _Regions(boxes, torch.cat([torch.cat(labels)[kept], torch.full_like(others, -1)]))

    def _alone(self, backbone: nn.Module, images: Tensor, boxes: Tensor) -> Tensor:
        """Return the cells of each box, where every block saw its own part and nothing else."""
        side, count = self.blocks, len(boxes)
        crops = _aligned(images, boxes, side * _PIXELS, images.shape[3])
        parts = crops.unflatten(3, (side, -1)).unflatten(2, (side, -1)).permute(0, 2, 4, 1, 3, 5)
        modes = {module: module.training for module in backbone.modules()}
        nn.Module.train(backbone, False)  # batch norm must keep the statistics of whole images
        maps = backbone(parts.flatten(0, 2))[self.level]
        for module, training in modes.items():
            module.training = training
        cells = nn.functional.interpolate(maps, _CELLS, mode="area")
        cells = cells.unflatten(0, (count, side, side)).permute(0, 3, 1, 4, 2, 5)
        return cells.flatten(4).flatten(2, 3)

    def forward(
        self, backbone: nn.Module, images: Tensor, maps: tuple[Tensor, ...], samples: list[Any]
    ) -> Tensor:
        """Return the loss, given the backbone's ``maps`` of the ``images``."""
        boxes, labels = self._choose(images, samples)
        if not len(boxes):  # every rank must still give every parameter a gradient
            return 0 * torch.stack([parameter.sum() for parameter in self.parameters()]).sum()
        if self.masked:
            cells = self._alone(backbone, images, boxes)
        else:
            cells = _aligned(maps[self.level], boxes, self.blocks * _CELLS, images.shape[3])
        cells = self.cell(cells.permute(0, 2, 3, 1))
        cells = torch.einsum("ryxw,cyxw->rcyx", cells, self.templates).float()
        # Background is set against the class that it most looks like.
        likeliest = (cells.sum((2, 3)) + self.biases).argmax(1)
        chosen = nn.functional.one_hot(labels.where(labels >= 0, likeliest), len(self.biases))
        own = (cells * chosen[..., None, None]).sum(1, keepdim=True)
        bias, offsets = (chosen * self.biases).sum(1), (chosen[..., None] * self.offsets).sum(1)
        scores, signs = pool_blocks(own, bias, offsets, _CELLS), 2.0 * (labels >= 0) - 1
        visible = None
        if (occluded := occlusion_masks(samples)) is not None:
            shares = _aligned(occluded, boxes, self.blocks, images.shape[3]).flatten(1)
            visible = (shares < COVERED) | (labels < 0)[:, None]
        whole = margin_loss(scores.sum(1, keepdim=True), signs)
        return self.weight_of_loss * (whole + margin_loss(scores, signs, visible=visible)).mean()


@MODELS.register_module()
class GridDetector(SingleStageDetector):
    """Any single-stage detector with a neck, trained beside :class:`PartTemplates`.

    Args:
        parts: their keywords. They read the finest map that the neck reads, and export drops them.
        **kwargs: those of ``SingleStageDetector``.
    """

    def __init__(self, *args: Any, parts: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(getattr(getattr(self, "neck", None), "in_channels", None), list | tuple):
            raise ValueError("GridDetector needs a neck that lists its in_channels, such as FPN")
        level = getattr(self.neck, "start_level", 0)
        sizes = self.neck.in_channels[level], self.bbox_head.num_classes, level
        self.parts = PartTemplates(*sizes, **(parts or {}))

    def loss(self, batch_inputs: Tensor, batch_data_samples: list[Any]) -> dict[str, Any]:
        maps = self.backbone(batch_inputs)
        losses = self.bbox_head.loss(self.neck(maps), batch_data_samples)
        parts = self.parts(self.backbone, batch_inputs, maps, batch_data_samples)
        return {**losses, "loss_parts": parts}
