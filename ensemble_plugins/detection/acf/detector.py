"""The face detector: it trains on windows, and searches whole images."""

from dataclasses import dataclass
from typing import Any

import torch
from mmdet.models import BaseDetector
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor

from ensemble_plugins.core.bfloat16 import has_bfloat16
from ensemble_plugins.core.checks import check_count, check_weight
from ensemble_plugins.detection.acf import shapes
from ensemble_plugins.detection.acf.channels import ChannelSampler
from ensemble_plugins.detection.acf.loss import WindowLoss
from ensemble_plugins.detection.acf.pyramid import Pyramid


@dataclass(frozen=True)
class Search:
    """The detector's ``test_cfg``."""

    min_face: float = 60
    scales_per_octave: int = 8
    exact_every: int = 1
    score_thr: float = 0.3
    nms_pre: int = 2000
    nms_overlap: float = 0.3
    max_per_img: int = 100
    bfloat16: bool = True

    def __post_init__(self) -> None:
        for name in ("min_face", "score_thr", "nms_overlap"):
            check_weight(f"test_cfg.{name}", getattr(self, name))
        if self.min_face < 8:
            raise ValueError(f"test_cfg.min_face must be at least 8 px, got {self.min_face!r}")
        check_count("test_cfg.scales_per_octave", self.scales_per_octave, 16)
        check_count("test_cfg.exact_every", self.exact_every, 16)
        check_count("test_cfg.nms_pre", self.nms_pre)
        check_count("test_cfg.max_per_img", self.max_per_img)


def _as_computed(channels: Tensor) -> Tensor:
    """Widen stored channels, unless autocast would only narrow them again."""
    return channels if torch.is_autocast_enabled(channels.device.type) else channels.float()


@MODELS.register_module(force=True)  # an export's copy may have come first
class ACFDetector(BaseDetector):
    """A small network and pose templates, slid over a pyramid of aggregate channel features.

    Its ``pred_instances`` also hold ``ellipses`` in FDDB's format, and ``window_bboxes``, the
    boxes before refinement. A score is sigmoid(s / 4) for the template's raw score s, so that the
    scores of confident detections do not all round to 1.

    Args:
        backbone: an ``ACFNet``.
        bbox_head: ``PoseTemplates``.
        grid: the keywords of :class:`WindowLoss`. Without it the detector cannot train.
        refiner: a ``FaceRefiner``, or none.
        test_cfg: the fields of :class:`Search`.
    """

    def __init__(
        self,
        backbone: dict[str, Any],
        bbox_head: dict[str, Any],
        grid: dict[str, Any] | None = None,
        refiner: dict[str, Any] | None = None,
        test_cfg: dict[str, Any] | None = None,
        train_cfg: None = None,  # mmdet's init_detector passes it
    ) -> None:
        super().__init__()
        self.backbone = MODELS.build(backbone)
        sizes = {"in_channels": self.backbone.widths[-1], "side": self.backbone.sides[-1]}
        self.bbox_head = MODELS.build({**bbox_head, **sizes})
        self.refiner = MODELS.build(refiner) if refiner else None
        poses = len(self.bbox_head.rolls)
        self.grid = None if grid is None else WindowLoss(self.backbone, poses, **grid)
        self.search = Search(**(test_cfg or {}))

    def extract_feat(self, batch_inputs: Tensor) -> list[Tensor]:
        return self.backbone(batch_inputs.contiguous(memory_format=torch.channels_last))

    def _forward(self, batch_inputs: Tensor, batch_data_samples: None = None) -> Tensor:
        """Return each template's score for every window of ``(n, 10, rows, columns)`` channels."""
        return self.bbox_head(self.extract_feat(batch_inputs)[-1])

    def loss(self, batch_inputs: list[Tensor], batch_data_samples: Any) -> dict[str, Tensor]:
        if self.grid is None or not isinstance(batch_data_samples, dict):
            raise ValueError("ACFDetector trains with model.grid set, on a FaceWindows data set")
        batch = {key: torch.cat(parts) for key, parts in batch_data_samples.items()}
        layers = self.extract_feat(_as_computed(torch.cat(batch_inputs)))
        losses = self.grid(layers, self.bbox_head, batch["signs"], batch["poses"])
        if self.refiner:
            if not len(batch["crops"]):
                raise ValueError("the refiner needs train_dataloader.dataset.crops above 0")
            losses["loss_refiner"] = self.refiner.loss(_as_computed(batch["crops"]), batch["faces"])
        return losses

    def scan(self, pyramid: Pyramid) -> Tensor:
        """Return the scores of the pyramid's windows, ``(templates, rows, columns)``."""
        fast = pyramid.canvas.is_cpu and has_bfloat16("cpu")
        with torch.autocast("cpu", torch.bfloat16, enabled=fast and self.search.bfloat16):
            return self._forward(pyramid.canvas)[0]

    def detect(self, image: ChannelSampler) -> InstanceData:
        search = self.search
        pyramid = Pyramid(image, search.min_face, search.scales_per_octave, search.exact_every)
        by_template = self.scan(pyramid)
        scores = torch.sigmoid(by_template.amax(0) / 4)
        rows, columns = pyramid.best(scores, search.score_thr, search.nms_pre)
        faces = pyramid.faces(rows, columns)
        faces[:, 4] = self.bbox_head.rolls[by_template[:, rows, columns].argmax(0)]
        kept = shapes.suppress(shapes.to_boxes(faces), search.nms_overlap, search.max_per_img)
        rough, scores = faces[kept], scores[rows, columns][kept]
        faces = self.refiner.refine(image, rough) if self.refiner else rough
        limits = faces.new_tensor([image.width, image.height] * 2)
        return InstanceData(
            bboxes=shapes.to_boxes(faces).clamp(min=0).minimum(limits),
            window_bboxes=shapes.to_boxes(rough).clamp(min=0).minimum(limits),
            ellipses=shapes.to_ellipses(faces),
            scores=scores,
            labels=torch.zeros_like(scores, dtype=torch.long),
        )

    def predict(self, batch_inputs: list[Tensor], batch_data_samples: list[Any]) -> list[Any]:
        for image, sample in zip(batch_inputs, batch_data_samples, strict=True):
            if tuple(image.shape[1:]) != tuple(sample.ori_shape):
                raise ValueError(
                    "ACFDetector scales images itself: take resizing and padding out of the test "
                    "pipeline, and set model.test_cfg.min_face"
                )
            sample.pred_instances = self.detect(ChannelSampler(image))
        return batch_data_samples
