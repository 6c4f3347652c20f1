"""COCO-format data whose files, classes and splits are found in its folder."""

import contextlib
from pathlib import Path
from typing import Any

from mmdet.evaluation import CocoMetric
from mmdet.registry import DATASETS, METRICS

from ensemble_plugins.detection.dataset import SplitDataset, cut_split
from ensemble_plugins.io.coco import COCOImage, find_parts, read_coco
from ensemble_plugins.io.images import image_size


def read_split(root: Path, split: str) -> tuple[list[COCOImage], list[str]]:
    """Return a split's images, and the classes of the training part.

    ``val`` without ``test`` serves as the test. With neither, every fifth image does.
    """
    parts = find_parts(root)
    images, classes = read_coco(root, *parts["train"])
    held_out = [part for part in ("test", "val") if part in parts]
    if split == "test" and held_out:
        return read_coco(root, *parts[held_out[0]])[0], classes
    if len(held_out) == 2:
        validation = [] if split == "train" else read_coco(root, *parts["val"])[0]
        return validation if split == "val" else images + validation, classes
    if not held_out:
        images = [image for i, image in enumerate(images) if (i % 5 == 0) == (split == "test")]
    return cut_split(images, split), classes


@DATASETS.register_module()
class CocoFolderDataset(SplitDataset):
    """A folder of COCO-format data. Classes are matched by name, so ids may differ by file."""

    def load_data_list(self) -> list[dict[str, Any]]:
        images, classes = read_split(Path(self.data_root), self.split)
        self._metainfo["classes"] = tuple(classes)
        labels, records = {name: label for label, name in enumerate(classes)}, []
        for number, image in enumerate(images):
            if unknown := [each.name for each in image.objects if each.name not in labels]:
                raise ValueError(
                    f"{image.path} has the class {unknown[0]!r}, which the training annotations "
                    "lack: correct its name, or add it to their categories"
                )
            instances = [
                {"bbox": each.box, "bbox_label": labels[each.name], "ignore_flag": int(each.crowd)}
                for each in image.objects
                if each.box[2] > each.box[0] and each.box[3] > each.box[1]
            ]
            width, height = image_size(image.path)
            record = {"img_id": number, "img_path": str(image.path), "instances": instances}
            records.append({**record, "width": width, "height": height})
        return records


@METRICS.register_module()
class CocoFolderMetric(CocoMetric):
    """``CocoMetric`` that prints nothing among the results, and scores no detections as 0."""

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        with contextlib.redirect_stdout(None):
            return super().compute_metrics(results) or {"bbox_mAP": 0.0}
