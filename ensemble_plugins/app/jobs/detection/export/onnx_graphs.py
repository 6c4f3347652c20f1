"""mmdet's way from an image to boxes, as two modules that ``torch.export`` can trace.

mmdet's own steps use OpenCV and branch on their data. Tests hold these modules to its results.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torchvision
from mmcv.transforms import Pad, Resize
from torch import Tensor, nn

_ONE = 2048  # OpenCV resizes bytes with weights of 11 bits


def _unsupported(what: str) -> ValueError:
    return ValueError(f"--onnx-boxes cannot express {what}: use --onnx, which returns the maps")


def _taps(length: Tensor, resized: Tensor, padded: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each output position, the source pixel before it, and how far past that it lies."""
    count: Any = padded.long().item()
    torch._check(count >= 2)
    positions = torch.arange(count).double()
    source = ((positions + 0.5) * (1 / (resized / length)) - 0.5).float()
    return positions, source.floor(), source - source.floor()


def _pair(values: Tensor, axis: int, before: Tensor, share: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the two neighbours along an axis, each with its weight."""
    shape = (-1, 1, 1) if axis == 0 else (-1, 1)
    return [
        (
            values.index_select(axis, index.long().clamp(0, values.shape[axis] - 1)).int(),
            (_ONE * weight).round().int().view(shape),
        )
        for index, weight in ((before, 1 - share), (before + 1, share))
    ]


class Prepare(nn.Module):
    """The test pipeline and the data preprocessor, with OpenCV's resizing to the bit."""

    def __init__(self, steps: Sequence[Any], preprocessor: Any) -> None:
        super().__init__()
        steps = list(steps[:-1])  # the last one packs
        self.resize = steps.pop(0) if steps and self._is(steps[0], Resize) else None
        self.pad = steps.pop(0) if steps and self._is(steps[0], Pad) else None
        if steps:
            raise _unsupported(f"the test pipeline's step {type(steps[0]).__name__}")
        if self.resize and (self.resize.backend, self.resize.interpolation) != ("cv2", "bilinear"):
            raise _unsupported("resizing other than OpenCV's bilinear")
        if self.pad and self.pad.padding_mode != "constant":
            raise _unsupported(f"padding_mode={self.pad.padding_mode!r}")
        if type(preprocessor).__name__ != "DetDataPreprocessor":
            raise _unsupported(f"the preprocessor {type(preprocessor).__name__}")
        self.preprocessor = preprocessor

    @staticmethod
    def _is(step: Any, kind: type) -> bool:
        return isinstance(step, kind) and type(step).__name__ == kind.__name__

    def _resized(self, size: Tensor) -> Tensor:
        if not self.resize:
            return size
        if self.resize.scale:
            limits = size.new_tensor(self.resize.scale[::-1])
        else:
            limits = (size * size.new_tensor(self.resize.scale_factor[::-1]) + 0.5).floor()
        if self.resize.keep_ratio:
            factor = torch.minimum(limits.amax(0) / size.amax(0), limits.amin(0) / size.amin(0))
            limits = (size * factor + 0.5).floor()
        return limits.clamp(min=1)

    def _padded(self, size: Tensor) -> Tensor:
        if not self.pad:
            return size
        if self.pad.pad_to_square:
            size = size.amax(0).expand(2)
        if self.pad.size_divisor:
            return (size / self.pad.size_divisor).ceil() * self.pad.size_divisor
        return size.maximum(size.new_tensor(self.pad.size[::-1])) if self.pad.size else size

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Take RGB bytes, ``(height, width, 3)``.

        Returns:
            The network's input, the width and height within it to which boxes are cut, and the
            factors from there to the image's pixels.
        """
        given = self.preprocessor
        size = torch.tensor(image.shape[:2]).double()
        resized = self._resized(size)
        shown = self._padded(resized)
        whole = (shown / given.pad_size_divisor).ceil() * given.pad_size_divisor
        (ys, top, down), (xs, left, across) = (
            _taps(size[axis], resized[axis], whole[axis].clamp(min=2)) for axis in (0, 1)
        )
        across = across * ((left >= 0) & (left < size[1].float() - 1))
        pixels: Any = 2
        for rows, weight in _pair(image, 0, top, down):
            (first, near), (second, far) = _pair(rows, 1, left, across)
            pixels = pixels + (first * near + second * far) // 16 * weight // 65536
        pixels = (pixels // 4).float().flip(2)  # mmdet's steps work on BGR

        def within(limits: Tensor, values: Tensor, filling: Any) -> Tensor:
            inside = (ys < limits[0])[:, None, None] & (xs < limits[1])[:, None]
            return torch.where(inside, values, values.new_tensor(filling))

        if self.pad:
            pixels = within(resized, pixels, self.pad.pad_val.get("img", 0))
        if given._channel_conversion:
            pixels = pixels.flip(2)
        if given._enable_normalize:
            pixels = (pixels - given.mean.flatten()) / given.std.flatten()
        pixels = within(shown, pixels, given.pad_value).permute(2, 0, 1)[None]
        return pixels, shown.flip(0).float(), (size / resized).flip(0).float()


def _best(logits: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Return the ``most`` highest logits and their places, filled up with ones that score 0."""
    if most <= 0:
        return logits, torch.arange(logits.shape[0])
    best, places = torch.cat([logits, logits.new_full((most,), -torch.inf)]).topk(most)
    return best, places * (best > -torch.inf)


class Detect(nn.Module):
    """A single-stage detector with its decoding and NMS, for one prepared image."""

    def __init__(self, detector: Any, heads: Sequence[str]) -> None:
        super().__init__()
        head = getattr(detector, "bbox_head", detector)
        if hasattr(detector, "tile_size"):
            raise _unsupported("a detector that predicts in tiles")
        if type(head).__name__ not in heads or not head.loss_cls.use_sigmoid:
            raise _unsupported(
                f"{type(head).__name__}, only {', '.join(heads)} with sigmoid scores"
            )
        nms = head.test_cfg["nms"]
        if nms.get("type", "nms") != "nms" or nms.keys() - {
            "type",
            "iou_threshold",
            "class_agnostic",
        }:
            raise _unsupported(f"nms={dict(nms)}")
        self.detector, self.settings = detector, head.test_cfg

    def _candidates(self, pixels: Tensor) -> list[Tensor]:
        """Return the boxes, class scores, final scores and labels of each level's best pairs."""
        head, most = self.detector.bbox_head, self.settings.get("nms_pre", -1)
        outputs = self.detector(pixels)
        priors = head.prior_generator.grid_priors([m.shape[2:] for m in outputs[0]], device="cpu")
        levels = []
        strides = head.prior_generator.strides
        for places, (stride, _), *maps in zip(priors, strides, *outputs, strict=True):
            logits, offsets, *centreness = (each[0].permute(1, 2, 0).flatten() for each in maps)
            logits, pairs = _best(logits, most)
            scores, rows = logits.sigmoid(), pairs // head.cls_out_channels
            places, offsets = places[rows], offsets.view(places.shape[0], -1)[rows]
            if hasattr(head, "integral"):  # GFL gives a distribution over each side's distance
                places, offsets = head.anchor_center(places), head.integral(offsets) * stride
            boxes = head.bbox_coder.decode(places, offsets)
            final = scores * centreness[0][rows].sigmoid() if centreness else scores
            levels.append((boxes, scores, final, pairs - rows * head.cls_out_channels))
        return [torch.cat(column) for column in zip(*levels, strict=True)]

    def forward(
        self, pixels: Tensor, limits: Tensor, factors: Tensor, threshold: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        boxes, class_scores, scores, labels = self._candidates(pixels)
        if self.detector.bbox_head.bbox_coder.clip_border:
            boxes = boxes.clamp(min=0).minimum(limits.repeat(2))
        boxes, usable = boxes * factors.repeat(2), class_scores > threshold
        if (least := self.settings.get("min_bbox_size", -1)) >= 0:
            usable = usable & ((boxes[:, 2:] - boxes[:, :2]).amin(1) > least)
        apart = boxes
        if not self.settings["nms"].get("class_agnostic"):
            apart = boxes + labels[:, None] * (boxes.max() - boxes.min() + 1)
        rows = usable.nonzero()[:, 0]
        overlap = self.settings["nms"]["iou_threshold"]
        rows = rows[torchvision.ops.nms(apart[rows], scores[rows], overlap)]
        rows = rows[(torch.arange(rows.shape[0]) < self.settings["max_per_img"]).nonzero()[:, 0]]
        return boxes[rows], scores[rows], labels[rows]
