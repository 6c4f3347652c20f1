"""A detector's network as a function of images alone, for counting and for tracing."""

from typing import Any

from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn


class WithImageShapes(nn.Module):
    """Two-stage detectors and transformers need each image's shape even for their raw outputs."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, images: Tensor) -> Any:
        shapes = dict.fromkeys(("img_shape", "pad_shape", "batch_input_shape"), images.shape[2:])
        nothing = InstanceData(bboxes=images.new_zeros(0, 4), labels=images.new_zeros(0).long())
        samples = [DetDataSample(metainfo=shapes, gt_instances=nothing) for _ in images]
        return self.detector(images, samples)
