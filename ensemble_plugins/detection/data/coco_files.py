"""Making mmdet's ``CocoDataset`` and ``CocoMetric`` read a COCO file as its names say.

Both number the classes in each file's own order, and then name them in the order of ``metainfo``.
They also need ``area``, and take a photo that is listed twice for two photos with half the boxes.
"""

import os
from collections.abc import Sequence
from typing import Any

from mmdet.datasets import CocoDataset
from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric
from mmdet.registry import DATASETS, METRICS


def tidy(content: dict[str, Any]) -> bool:
    """Fill in what tools leave out, and list each photo once. Return whether that changed much."""
    first: dict[str, Any] = {}
    ids = {
        image["id"]: first.setdefault(os.path.normpath(image["file_name"]), image)["id"]
        for image in content["images"]
    }
    given, kept, owners = content.get("annotations", []), [], dict[object, object]()
    changed = len(first) < len(ids) or not all({"area", "iscrowd"} <= e.keys() for e in given)
    for entry in given:
        listed = entry["image_id"]
        entry["image_id"] = ids.get(listed, listed)
        entry.setdefault("area", entry["bbox"][2] * entry["bbox"][3])
        entry.setdefault("iscrowd", 0)
        box = entry["image_id"], entry["category_id"], *entry["bbox"]
        if owners.setdefault(box, listed) == listed:  # or else the photo's other id has it too
            kept.append(entry)
    content.update(images=[*first.values()], annotations=kept)
    return changed


class _TidyCOCO(COCO):
    def createIndex(self) -> None:
        tidy(self.dataset)
        super().createIndex()

    def get_cat_ids(self, cat_names: Sequence[str] = ()) -> list[int]:
        """Return an id for each name in turn. A class that the file lacks gets a new one."""
        ids = {category["name"]: number for number, category in self.cats.items()}
        for name in cat_names:
            if name not in ids:
                ids[name] = number = max(self.cats, default=0) + 1
                self.cats[number] = {"id": number, "name": name}
        return [ids[name] for name in cat_names]


@DATASETS.register_module()
class NamedCocoDataset(CocoDataset):
    """A ``CocoDataset`` whose labels are the places of their names in ``metainfo``."""

    COCOAPI = _TidyCOCO


@METRICS.register_module()
class NamedCocoMetric(CocoMetric):
    """The ``CocoMetric`` for a ``NamedCocoDataset``."""

    def __init__(self, ann_file: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._coco_api = _TidyCOCO(ann_file)

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        scores = super().compute_metrics(results)
        # COCO's evaluator sorts the categories by id, and mmdet names its results as if it had not.
        keys = [f"{name}_precision" for name in self.dataset_meta["classes"]]
        by_id = [key for _, key in sorted(zip(self.cat_ids, keys, strict=True))]
        return scores | {
            key: scores[at] for key, at in zip(by_id, keys, strict=True) if at in scores
        }
