"""FDDB as an mmdet data set and metric."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from mmdet.registry import DATASETS, METRICS
from mmengine.evaluator import BaseMetric

from ensemble_plugins.detection.dataset import SplitDataset
from ensemble_plugins.detection.found import Found
from ensemble_plugins.io.fddb import bounding_boxes, read_folds
from ensemble_plugins.io.images import image_size
from ensemble_plugins.scoring.fddb import ROC, match_image

FOLDS = {"trainval": range(1, 9), "train": range(1, 8), "val": (8,), "test": (9, 10)}


@DATASETS.register_module()
class FDDBDataset(SplitDataset):
    """FDDB as distributed. Folds 1-7 train, 8 validates, and 9-10 test.

    A face's box is the tightest around its ellipse, cut at the image's edge.
    """

    METAINFO: ClassVar = {"classes": ("face",), "palette": [(0, 255, 0)]}

    def load_data_list(self) -> list[dict[str, Any]]:
        records = []
        for number, image in enumerate(read_folds(Path(self.data_root), FOLDS[self.split])):
            width, height = image_size(image.path)
            boxes = bounding_boxes(image.ellipses).clip(0, [width, height, width, height])
            faces = [{"bbox": box, "bbox_label": 0, "ignore_flag": 0} for box in boxes.tolist()]
            record = {"img_id": number, "img_path": str(image.path), "instances": faces}
            records.append({**record, "width": width, "height": height, "ellipses": image.ellipses})
        return records


@METRICS.register_module()
class FDDBMetric(BaseMetric):
    """FDDB's true-positive rates. ``PackDetInputs`` must keep ``ellipses`` in its ``meta_keys``."""

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            if "ellipses" not in sample:
                raise ValueError("FDDBMetric needs 'ellipses' in the meta_keys of PackDetInputs")
            rows = Found.of(sample["pred_instances"]).rows().tolist()
            height, width = sample["ori_shape"]
            matches = match_image(sample["ellipses"], rows, (width, height))
            self.results.append((matches, len(sample["ellipses"])))

    def compute_metrics(self, results: list[tuple[np.ndarray, int]]) -> dict[str, float]:
        matches, faces = zip(*results, strict=True)
        roc = ROC.from_matches(matches, sum(faces))
        self.details = roc.curve()
        return roc.summary()
