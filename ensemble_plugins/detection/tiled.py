"""Any detector, run on overlapping tiles of a large image.

An export carries a copy of this file: import only the hosts here.
"""

import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import batched_nms

_SAME_OBJECT = 0.5  # IoU
_COARSEST_STRIDE = 32


def _spans(length: int, size: int, overlap: int) -> list[tuple[int, float, float]]:
    """Return each tile's start, and between which places it answers for an object's centre.

    That reaches a little past the middle of an overlap, so that no object falls between two tiles.

    >>> _spans(200, 128, 32), _spans(100, 128, 32)
    ([(0, -inf, 104.0), (72, 96.0, inf)], [(0, -inf, inf)])
    """
    steps = max(0, math.ceil((length - size) / (size - overlap)))
    starts = [0, *(round((n + 1) * (length - size) / steps) for n in range(steps))]
    cuts = [-math.inf, *((a + size + b) / 2 for a, b in pairwise(starts)), math.inf]
    return [(at, cuts[n] - overlap / 8, cuts[n + 1] + overlap / 8) for n, at in enumerate(starts)]


class _Tiling:
    """Goes before a detector's class, and changes only how it predicts."""

    tile_size: int
    tile_overlap: int
    test_cfg: Any

    def _in_tiles(self, image: Tensor) -> Iterator[InstanceData]:
        size = self.tile_size
        spans = (_spans(length, size, self.tile_overlap) for length in image.shape[1:])
        for (top, above, below), (left, before, after) in product(*spans):
            tile = image[None, :, top : top + size, left : left + size]
            shape = height, width = tuple(tile.shape[2:])
            right, bottom = (min(-side % _COARSEST_STRIDE, size - side) for side in (width, height))
            tile = F.pad(tile, (0, right, 0, bottom))
            facts = {"img_shape": shape, "ori_shape": shape, "scale_factor": (1.0, 1.0)}
            facts |= dict.fromkeys(("pad_shape", "batch_input_shape"), tuple(tile.shape[2:]))
            samples = [DetDataSample(metainfo=facts)]
            found = super().predict(tile, samples)[0].pred_instances  # type: ignore[misc]
            found.bboxes = found.bboxes.float() + found.bboxes.new_tensor([left, top] * 2).float()
            x, y = ((found.bboxes[:, :2] + found.bboxes[:, 2:]) / 2).T
            yield found[(before <= x) & (x <= after) & (above <= y) & (y <= below)]

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[Any], rescale: bool = True
    ) -> list[Any]:
        limits = self.test_cfg or {}
        most = (limits.get("rcnn") or limits).get("max_per_img")
        for image, sample in zip(batch_inputs, batch_data_samples, strict=True):
            height, width = sample.img_shape[:2]
            found = InstanceData.cat([*self._in_tiles(image[:, :height, :width])])
            best = batched_nms(found.bboxes, found.scores.float(), found.labels, _SAME_OBJECT)
            sample.pred_instances = found = found[best[:most]]
            if rescale:
                found.bboxes /= found.bboxes.new_tensor([*sample.scale_factor] * 2)
        return batch_data_samples


@MODELS.register_module(force=True)  # an export's copy may be imported beside this one
def TiledDetector(tiles: dict[str, Any], **model: Any) -> torch.nn.Module:
    """Build a stock detector that predicts one tile at a time, and joins the boxes.

    Args:
        tiles: the detector's own ``type``, a tile's ``size``, and the least ``overlap`` of two
            tiles. Both are in pixels after the pipeline's ``Resize``. An object that is longer than
            the overlap may be found in pieces.
        model: the other keys of the detector's config.
    """
    size, overlap = tiles.get("size"), tiles.get("overlap")
    if not (isinstance(size, int) and isinstance(overlap, int) and 0 <= 2 * overlap <= size > 0):
        raise ValueError(f"tiles needs a size, and an overlap of at most half that, got {tiles}")
    detector = MODELS.build(ConfigDict(type=tiles["type"], **model))
    stock = type(detector)
    settings = {"tile_size": size, "tile_overlap": overlap}
    detector.__class__ = type(f"Tiled{stock.__name__}", (_Tiling, stock), settings)
    return detector
