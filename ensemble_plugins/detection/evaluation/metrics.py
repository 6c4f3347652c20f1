"""The scores of COCO, FDDB and WIDER FACE, as mmdet metrics."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from mmdet.evaluation import CocoMetric
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric

from ensemble_plugins.detection.data.records import wanted_of
from ensemble_plugins.detection.evaluation.found import Found
from ensemble_plugins.detection.evaluation.recall import matches_of
from ensemble_plugins.scoring.boxes import average_precision
from ensemble_plugins.scoring.fddb import ROC, match_image
from ensemble_plugins.scoring.widerface import score_levels

_COCO_CAP = 100


@METRICS.register_module()
class CocoFolderMetric(CocoMetric):
    """A ``CocoMetric`` that keeps standard output clean, and gives 0 if nothing is detected.

    If the data has no small, medium or large objects, that score is left out, whereas COCO's
    evaluator gives -1. Every detection counts, whereas that evaluator takes only 100 of each class
    in an image. Each class's mAP is
    left in ``per_class``.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.per_class: dict[str, float] = {}
        self.lists_classes: bool = self.classwise
        self.classwise: bool = True

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        most = max((len(found["scores"]) for _, found in results), default=0)
        self.proposal_nums: list[int] = [*self.proposal_nums[:2], max(most, self.proposal_nums[2])]
        with contextlib.redirect_stdout(None):
            scores = super().compute_metrics(results)
        scores = scores or dict.fromkeys(("bbox_mAP", "bbox_mAP_50", "bbox_mAP_75"), 0.0)
        scores = {name: float(score) for name, score in scores.items() if score >= 0}
        keys = {name: f"{name}_precision" for name in self.dataset_meta["classes"]}
        take = scores.get if self.lists_classes else scores.pop
        self.per_class = {name: take(key, 0.0) for name, key in keys.items() if key in scores}
        if most > _COCO_CAP and self.per_class:  # which COCO fixes for this one score
            scores["bbox_mAP"] = round(fmean(self.per_class.values()), 3)
        return scores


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


@METRICS.register_module()
class WIDERFaceMetric(BaseMetric):
    """Average precision on all valid faces. ``PackDetInputs`` must keep ``instances``.

    On the official validation set it adds ``easy``, ``medium`` and ``hard``, if the data folder
    holds the official ``eval_tools/ground_truth``.
    """

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            if "instances" not in sample:
                raise ValueError("WIDERFaceMetric needs 'instances' in PackDetInputs' meta_keys")
            record, found = {"instances": sample["instances"]}, Found.of(sample["pred_instances"])
            outcome = matches_of(record, found), len(wanted_of(record))
            self.results.append((Path(sample["img_path"]), found, *outcome))

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        paths, found, matches, faces = zip(*results, strict=True)
        scores, hits, _ = np.concatenate(matches).T
        metrics = {"average_precision": average_precision(scores, hits > 0, max(sum(faces), 1))}
        part = paths[0].parents[2]  # <part>/images/<event>/<image>
        ground_truth = part.parent / "eval_tools" / "ground_truth"
        if part.name == "WIDER_val" and ground_truth.is_dir():
            names = (f"{path.parent.name}/{path.stem}" for path in paths)
            by_name = dict(zip(names, found, strict=True))

            def boxes_of(name: str) -> np.ndarray:
                if name not in by_name:
                    raise ValueError(
                        f"{ground_truth} lists the image {name}, which was not tested: "
                        "test the whole validation set, or move that folder away"
                    )
                return by_name[name].box_rows()

            metrics |= score_levels(ground_truth, boxes_of)
        return metrics
