"""WIDER FACE, from its official files, as an mmdet data set and metric."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from mmdet.registry import DATASETS, METRICS
from mmengine.evaluator import BaseMetric

from ensemble_plugins.detection.dataset import SplitDataset, cut_split
from ensemble_plugins.detection.found import Found
from ensemble_plugins.detection.recall import matches_of, wanted_of
from ensemble_plugins.io.images import image_size
from ensemble_plugins.io.widerface import OCCLUSION_LEVELS, read_widerface
from ensemble_plugins.scoring.boxes import average_precision
from ensemble_plugins.scoring.widerface import score_levels


@DATASETS.register_module()
class WIDERFaceTextDataset(SplitDataset):
    """WIDER FACE as distributed. Its validation set tests, and a tenth of the rest validates.

    Faces that are marked invalid, or have a side under ``min_size`` pixels, are ignored: finding
    one is neither a hit nor a mistake.
    """

    METAINFO: ClassVar = {"classes": ("face",), "palette": [(0, 255, 0)]}

    def __init__(self, *args: Any, min_size: float = 0, **kwargs: Any) -> None:
        self.min_size = min_size
        super().__init__(*args, **kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        images = read_widerface(Path(self.data_root), "val" if self.split == "test" else "train")
        records = []
        for number, image in enumerate(cut_split(images, self.split)):
            width, height = image_size(image.path)
            small = (image.boxes[:, 2:] - image.boxes[:, :2] < self.min_size).any(1)
            faces = [
                {"bbox": box, "bbox_label": 0, "ignore_flag": int(ignored)}
                | {"occlusion": OCCLUSION_LEVELS[level]}
                for box, ignored, level in zip(
                    image.boxes.tolist(), image.invalid | small, image.occlusion, strict=True
                )
            ]
            record = {"img_id": number, "img_path": str(image.path), "instances": faces}
            records.append({**record, "width": width, "height": height})
        return records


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
