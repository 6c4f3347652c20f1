"""FDDB's rates for each kind of region that the face detector gives."""

from collections.abc import Sequence
from typing import Any

from mmdet.registry import METRICS

from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.detection.evaluation.metrics import FDDBMetric


@METRICS.register_module()
class FDDBRegionMetric(FDDBMetric):
    """Scores the detections' ``ellipses``, ``bboxes`` or ``window_bboxes``."""

    def __init__(self, region: str = "ellipses", prefix: str | None = None) -> None:
        check_choice("region", region, ("ellipses", "bboxes", "window_bboxes"))
        super().__init__(prefix=prefix)
        self.region = region

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            found = dict(sample["pred_instances"])
            if self.region != "ellipses":
                found["bboxes"] = found[self.region]
                del found["ellipses"]
            super().process(data_batch, [{**sample, "pred_instances": found}])
