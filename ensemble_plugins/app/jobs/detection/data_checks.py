"""Faults in mmdet's own data sets that would waste a training, found before it starts."""

from pathlib import Path
from typing import Any

from mmdet.registry import DATASETS
from mmengine import Config

from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.detection.data import Record, check_placed, records_of, require_boxes
from ensemble_plugins.io.boxes.records import checked_size


def _sized_records(dataset: Any, upright: bool) -> list[Record]:
    """Return the records of images with boxes, once their stated sizes hold for those on disk."""
    records = [each for each in records_of(dataset) if {"width", "instances"} <= each.keys()]
    for record in records:
        if upright and (path := Path(record["img_path"])).is_file():
            stated = float(record["width"]), float(record["height"])
            record["width"], record["height"] = checked_size(path, stated, dataset.ann_file)
    return records


def check_mmdet_data(config: Config, training: bool) -> None:
    """Do for mmdet's own data sets what ours do as they load."""
    only_writes = any(
        node.get("format_only") for node in nested_dicts(config.get("test_evaluator"))
    )
    for stage in ("test", "train") if training else ("test",):
        nodes = list(nested_dicts(config.get(f"{stage}_dataloader")))
        # These ways to load an image leave it as it is stored, whatever its EXIF tag.
        ways = [str(node.get("color_type")) for node in nodes]
        upright = not any(way.endswith(("ignore_orientation", "unchanged")) for way in ways)
        datasets = [
            DATASETS.build({**node, "pipeline": []})
            for node in nodes
            if node.get("ann_file") and "split" not in node
        ]
        records = [record for dataset in datasets for record in _sized_records(dataset, upright)]
        check_placed(records)
        if records and not (stage == "test" and only_writes):
            require_boxes(records, [dataset.ann_file for dataset in datasets], stage)
