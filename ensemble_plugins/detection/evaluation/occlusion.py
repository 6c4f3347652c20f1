"""The occlusion report: what any detector still finds of partly hidden objects."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmcv.transforms import Compose, Resize
from mmdet.registry import LOOPS, TRANSFORMS
from mmengine.dataset import pseudo_collate
from mmengine.dist import all_gather_object, get_dist_info
from mmengine.runner import TestLoop

from ensemble_plugins.core.checks import check_choice, check_weight
from ensemble_plugins.detection.data.dataset import load_image, with_image
from ensemble_plugins.detection.data.occluders import PLACEMENTS, cover
from ensemble_plugins.detection.data.records import Record, boxes_of, records_of
from ensemble_plugins.detection.data.widerface import WIDERFaceTextDataset
from ensemble_plugins.detection.evaluation.found import Found
from ensemble_plugins.detection.evaluation.recall import (
    recall_by_level,
    roc_of,
    with_overlap_levels,
)
from ensemble_plugins.io.faces.cofw import COFWFace, read_cofw
from ensemble_plugins.io.faces.widerface import OCCLUSION_LEVELS
from ensemble_plugins.io.progress import track
from ensemble_plugins.scoring.fddb import ROC

_WIDERFACE_MIN_SIZE = 32
_COFW_HEAVY = 0.3


class _Recorder:
    """A metric that keeps the ordinary test's detections, so that it need not run twice."""

    def __init__(self) -> None:
        self.results: list[tuple[str, Found]] = []

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        self.results += [(s["img_path"], Found.of(s["pred_instances"])) for s in data_samples]

    def evaluate(self, size: int) -> dict[str, float]:
        return {}


def _from_all_ranks(pairs: list[tuple[Any, Found]]) -> dict[Any, Found]:
    return {key: found for part in all_gather_object(pairs) for key, found in part}


def _cofw_record(face: COFWFace) -> Record:
    level = "heavy" if face.hidden >= _COFW_HEAVY else "other"
    instance = {"bbox": face.box.tolist(), "bbox_label": 0, "ignore_flag": 0, "occlusion": level}
    return with_image({"img_id": 0, "img_path": None, "instances": [instance]}, face.image)


@LOOPS.register_module()
class OcclusionTestLoop(TestLoop):
    """Tests as usual, then measures recall on hidden objects at one threshold.

    The threshold is the lowest that gives ``fppi`` false positives an image on the untouched test
    set. A hit needs an IoU of 0.5, with the ellipse where the data set has them.

    Args:
        shares: how much of each object to cover with a patch of another test image, in turn.
        placement: ``"inside"`` for a rectangle anywhere in the box, or ``"side"`` for a strip.
        fppi: the false positives an image that set the threshold.
        seed: fixes the occluders. They do not depend on the run's seed, or on the detector.
        widerface: a WIDER FACE folder, to add recall on its validation faces of 32 px or more.
        widerface_levels: the occlusion levels to report. Only images that hold one are run.
        widerface_scale: the factor that takes the place of the test pipeline's ``Resize`` there.
        cofw: COFW's test file, to add recall on its faces with 30% or more of their landmarks
            hidden, and on the others.
    """

    def __init__(
        self,
        *args: Any,
        shares: Sequence[float] = (0.2, 0.4, 0.6),
        placement: str = "inside",
        fppi: float = 0.1,
        seed: int = 0,
        widerface: str | None = None,
        widerface_levels: Sequence[str] = OCCLUSION_LEVELS,
        widerface_scale: float = 1.0,
        cofw: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        check_weight("fppi", fppi)
        check_choice("placement", placement, PLACEMENTS)
        if not isinstance(shares, Sequence) or not all(0 < share <= 1 for share in shares):
            raise ValueError(f"shares must list fractions above 0, such as [0.4], got {shares!r}")
        for level in widerface_levels:
            check_choice("occlusion level", level, OCCLUSION_LEVELS)
        self.shares, self.placement, self.fppi, self.seed = shares, placement, fppi, seed
        self.records = records_of(self.dataloader.dataset)
        if shares and len(self.records) < 2:
            raise ValueError("occluders are cut from other test images: give at least two")
        self.load, *self.steps = self.dataloader.dataset.pipeline.transforms
        self.recorder = _Recorder()
        self.evaluator.metrics.append(self.recorder)

        self.widerface_levels, self.widerface_scale = widerface_levels, widerface_scale
        # Read now, so that a wrong path fails before training.
        self.cofw = [_cofw_record(face) for face in read_cofw(Path(cofw))] if cofw else []
        self.widerface: list[Record] = []
        if widerface:
            dataset = WIDERFaceTextDataset(str(widerface), "test", min_size=_WIDERFACE_MIN_SIZE)
            self.widerface = [
                record
                for record in records_of(dataset)
                if any(
                    face["occlusion"] in widerface_levels and not face["ignore_flag"]
                    for face in record["instances"]
                )
            ]

    @torch.no_grad()
    def _detect(
        self, title: str, count: int, load: Callable[[int], Record], steps: list[Any]
    ) -> list[Found]:
        rank, ranks = get_dist_info()
        pipeline, indices, pairs = Compose(steps), range(rank, count, ranks), []
        for index in indices if rank else track(indices, title, len(indices)):
            (sample,) = self.runner.model.test_step(pseudo_collate([pipeline(load(index))]))
            pairs.append((index, Found.of(sample.pred_instances)))
        found = _from_all_ranks(pairs)
        return [found[index] for index in range(count)]

    def _covered(self, share: float, index: int) -> Record:
        random, count = np.random.default_rng([self.seed, index]), len(self.records)
        other = (index + random.integers(1, count)) % count
        own, donor = (self.load(dict(self.records[i])) for i in (index, other))
        pictures = own["img"], boxes_of(own), donor["img"], boxes_of(donor)
        return {**own, "img": cover(*pictures, share, self.placement, random)}

    def _on_widerface(self, threshold: float) -> dict[str, float]:
        resize = {"type": "mmdet.Resize", "scale_factor": float(self.widerface_scale)}
        steps = [TRANSFORMS.build(resize) if isinstance(s, Resize) else s for s in self.steps]
        records = self.widerface
        found = self._detect("WIDER FACE", len(records), lambda i: load_image(records[i]), steps)
        roc = roc_of(records, found)
        report = {"fppi": float(roc.false_positives[roc.scores >= threshold][-1] / roc.images)}
        # A detector could gain at a carried-over threshold just by firing more on these images.
        cuts = {f"@{fppi:g}fppi": roc.threshold(fppi) for fppi in (self.fppi, 10 * self.fppi)}
        for suffix, cut in {"": threshold, **cuts}.items():
            recalls = recall_by_level(records, found, cut)
            report |= {k + suffix: recalls[k] for k in self.widerface_levels if k in recalls}
        return {f"widerface/{key}": value for key, value in report.items()}

    def _on_cofw(self, threshold: float) -> dict[str, float]:
        found = self._detect("COFW", len(self.cofw), lambda i: dict(self.cofw[i]), self.steps)
        recalls = recall_by_level(self.cofw, found, threshold)
        return {f"cofw/{level}": recall for level, recall in recalls.items()}

    def _under_occluders(
        self, found: list[Found], threshold: float, clean: ROC
    ) -> dict[str, float]:
        report, curve = {}, []
        for share in (0, *self.shares):
            name = f"covered{100 * share:g}"
            if share:
                load = partial(self._covered, share)
                found = self._detect(name, len(self.records), load, self.steps)
            roc = roc_of(self.records, [each.take(each.scores >= threshold) for each in found])
            report[name] = float(roc.discrete[-1])
            report[f"{name}_fppi"] = float(roc.false_positives[-1] / roc.images)
            curve.append((share, report[name]))
        first = self.evaluator.metrics[0]  # whose details the comparison's report draws
        first.details = {**clean.curve(), **getattr(first, "details", {}), "covered": curve}
        return report

    def run(self) -> dict[str, Any]:
        self.recorder.results.clear()
        metrics = super().run()
        by_path = _from_all_ranks(self.recorder.results)
        found = [by_path[record["img_path"]] for record in self.records]
        roc = roc_of(self.records, found)
        threshold = roc.threshold(self.fppi)
        # With no score low enough to keep, the threshold is infinite, which JSON cannot hold.
        report = {"threshold": threshold if np.isfinite(threshold) else None}
        report |= recall_by_level([*map(with_overlap_levels, self.records)], found, threshold)
        report |= self._under_occluders(found, threshold, roc)
        if self.widerface:
            report |= self._on_widerface(threshold)
        if self.cofw:
            report |= self._on_cofw(threshold)
        self.runner.logger.info(f"Occlusion report: {report}")
        return metrics | {f"occlusion/{key}": value for key, value in report.items()}
