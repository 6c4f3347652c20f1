"""COCO files that mmdet's own data set and metric misread."""

import json

import pytest
import torch
from mmdet.registry import DATASETS, METRICS
from mmengine import Config
from PIL import Image

from ensemble_plugins.app.engine.runner.loaders import build_loader
from ensemble_plugins.app.jobs.detection.coco_files import follow_coco_files
from ensemble_plugins.detection import CocoFolderDataset
from ensemble_plugins.detection.data.records import records_of

BOXES = {"cat": [2, 2, 10, 10], "dog": [20, 20, 30, 30]}
CORNERS = {name: [x, y, x + w, y + h] for name, (x, y, w, h) in BOXES.items()}


def write(path, names, *, twice=False, bare=False):
    Image.new("RGB", (64, 64)).save(path.with_suffix(".png"))
    image = {"file_name": path.with_suffix(".png").name, "width": 64, "height": 64}
    facts = {} if bare else {"area": 100, "iscrowd": 0}
    content = {
        "categories": [{"id": n, "name": name} for n, name in enumerate(names, 1)],
        "images": [{"id": n, **image} for n in range(1, 2 + twice)],
        "annotations": [
            {"id": n, "image_id": n if twice else 1, "category_id": n, "bbox": BOXES[name], **facts}
            for n, name in enumerate(names, 1)
        ],
    }
    path.write_text(json.dumps(content))


def followed(folder, classes):
    dataset = {"type": "mmdet.CocoDataset", "data_root": str(folder), "data_prefix": {"img": ""}}
    dataset["metainfo"] = {"classes": classes}
    loaders = {
        f"{part}_dataloader": {"dataset": {**dataset, "ann_file": f"{part}.json"}}
        for part in ("train", "test")
    }
    metric = {"type": "CocoMetric", "ann_file": str(folder / "test.json"), "classwise": True}
    follow_coco_files(config := Config({"model": {}, "test_evaluator": metric, **loaders}), None)
    return config


def named_boxes(dataset):
    (record,), classes = records_of(dataset), dataset.metainfo["classes"]
    return {classes[each["bbox_label"]]: each["bbox"] for each in record["instances"]}


@pytest.mark.parametrize(
    ("classes", "tested", "fault"),
    [
        (("dog", "cat"), ("cat", "dog"), {}),
        (("bird", "cat", "dog"), ("cat", "dog"), {}),
        (("cat", "dog"), ("dog", "cat"), {}),
        (("cat", "dog"), ("cat", "dog"), {"twice": True}),
        (("cat", "dog"), ("cat", "dog"), {"bare": True}),
    ],
)
def test_every_box_has_its_name_in_training_and_in_the_score(tmp_path, classes, tested, fault):
    write(tmp_path / "train.json", ("cat", "dog"), **fault)
    write(tmp_path / "test.json", tested, **fault)
    config = followed(tmp_path, classes)
    for loader in config.train_dataloader, config.test_dataloader:
        dataset = DATASETS.build(loader.dataset)
        assert named_boxes(dataset) == CORNERS
    metric = METRICS.build(config.test_evaluator)
    metric.dataset_meta = dataset.metainfo
    label = torch.tensor([dataset.metainfo["classes"].index("cat")])
    found = {"bboxes": torch.tensor([CORNERS["cat"]]), "scores": torch.ones(1), "labels": label}
    metric.process(None, [{"img_id": 1, "ori_shape": (64, 64), "pred_instances": found}])
    scores = metric.evaluate(1)
    assert [scores[f"coco/{key}"] for key in ("cat_precision", "dog_precision")] == [1, 0]


def test_a_class_that_metainfo_lacks_is_named(tmp_path):
    for part in "train", "test":
        write(tmp_path / f"{part}.json", ("cat", "dog"))
    with pytest.warns(UserWarning, match=r"leaves out 'cat' \(1 boxes\)"):
        followed(tmp_path, ("dog",))
    with pytest.raises(ValueError, match="has no class 'Cat'"):
        followed(tmp_path, ("Cat", "dog"))


def test_a_folders_photo_under_two_ids_keeps_all_its_boxes(tmp_path):
    write(tmp_path / "train.json", ("cat", "dog"), twice=True)
    assert named_boxes(CocoFolderDataset(str(tmp_path), "all")) == CORNERS


def test_a_spawned_worker_reads_mmdets_own_data_set(tmp_path):
    for part in "train", "test":
        write(tmp_path / f"{part}.json", ("cat", "dog"))
    loader = followed(tmp_path, ("cat", "dog")).test_dataloader.to_dict()
    loader |= {"sampler": {"type": "DefaultSampler"}, "batch_size": 1, "num_workers": 1}
    (batch,) = build_loader({**loader, "multiprocessing_context": "spawn"}, 0, False)
    assert batch["img_path"] == [str(tmp_path / "test.png")]
