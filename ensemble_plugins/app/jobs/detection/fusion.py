"""The true ensemble of several detectors, which fuses their boxes."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.utils import weighted_boxes_fusion
from mmengine.structures import InstanceData
from torchvision.ops import box_iou

_REGIONS = ("ellipses", "window_bboxes")  # what the face detector gives beside its boxes


def _fuse(members: Sequence[InstanceData]) -> InstanceData:
    """Average the boxes that agree, by score. A box that few members found loses score."""
    members = [each[(each.bboxes[:, 2:] > each.bboxes[:, :2]).all(1)] for each in members]
    every = InstanceData.cat(members)
    if not len(every):
        return every
    columns = ([each[key].tolist() for each in members] for key in ("bboxes", "scores", "labels"))
    boxes, scores, labels = weighted_boxes_fusion(*columns)
    fused = InstanceData(bboxes=boxes.float(), scores=scores.float(), labels=labels.long())
    fused = fused.to(every.bboxes.device)
    if regions := [key for key in _REGIONS if key in every]:
        overlap = box_iou(fused.bboxes, every.bboxes)
        nearest = (overlap == overlap.amax(0)) | (overlap == overlap.amax(1, keepdim=True))
        shares = torch.nn.functional.normalize(nearest * every.scores, p=1)
        for key in regions:
            fused[key] = shares @ every[key]
    return fused


def combine(outputs: Sequence[list[Any]]) -> list[Any]:
    """Join each member's ``test_step`` result for one batch, by weighted box fusion."""
    combined = []
    for samples in zip(*outputs, strict=True):
        combined.append(samples[0].clone())
        combined[-1].pred_instances = _fuse([sample.pred_instances for sample in samples])
    return combined
