"""The splits of boxes, and what a run of a detector is known to have read."""

import json
import shutil
from pathlib import Path

import pytest
from mmengine import Config

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint, config_text
from ensemble_plugins.app.engine.config.editing import overridden
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.engine.data.checks import check_data
from ensemble_plugins.app.engine.data.contents import Contents
from ensemble_plugins.app.engine.data.leaks import remove_leaks, unseen
from ensemble_plugins.app.engine.data.selection import in_scope
from ensemble_plugins.app.engine.data.splits import Part, Splits
from ensemble_plugins.app.jobs.detection.job import DetectionJob
from ensemble_plugins.detection import CocoFolderDataset

JOB = DetectionJob()
SCOPE = Config({"default_scope": "mmdet"})


@pytest.fixture
def write(tmp_path, write_classes):
    """Return a function that lists some of 60 photos in a COCO file."""
    write_classes(tmp_path, classes=1, images=60)

    def write(name, numbers, categories=("cat",)):
        images = [
            {"id": i, "file_name": f"class0/{number}.png", "width": 32, "height": 32}
            for i, number in enumerate(numbers)
        ]
        box = {"bbox": [4, 4, 20, 20], "area": 400}
        boxes = [
            {"id": i, "image_id": i, "category_id": i % len(categories), **box}
            for i in range(len(images))
        ]
        names = [{"id": i, "name": each} for i, each in enumerate(categories)]
        content = {"images": images, "annotations": boxes, "categories": names}
        (tmp_path / name).write_text(json.dumps(content))

    return write


def stems(root, split):
    return {path.stem for path in CocoFolderDataset(str(root), split).image_paths()}


def test_a_test_photo_never_trains_under_any_name(write, tmp_path):
    shutil.copy(tmp_path / "class0/4.png", tmp_path / "class0/copy.png")
    write("annotations.json", [0, 1, 2, 3, "copy"])
    write("val.json", [3, 4])
    assert (stems(tmp_path, "trainval"), stems(tmp_path, "test")) == ({"0", "1", "2"}, {"3", "4"})


def test_a_photo_keeps_its_split_as_others_come(write, tmp_path):
    write("annotations.json", range(7, 60))
    before = [stems(tmp_path, split) for split in ("train", "val", "test")]
    write("annotations.json", range(60))
    after = [stems(tmp_path, split) - set("0123456") for split in ("train", "val", "test")]
    assert after == before
    assert all(before)
    assert sum(map(len, before)) == 53


def test_two_forms_of_a_name_are_one_class(write, tmp_path):
    write("annotations.json", range(4), ["café", "cafe\u0301", "a\xa0b", "a b"])
    assert CocoFolderDataset(str(tmp_path), "all").metainfo["classes"] == ("café", "a b")


def test_copies_leave_the_training_of_mmdets_own_data_sets(write, tmp_path):
    write("train.json", range(5))
    write("test.json", [1, 3, 9])
    own = {"type": "CocoDataset", "data_root": str(tmp_path), "data_prefix": {"img": ""}}
    train, test = (
        {**own, "ann_file": f"{part}.json", "metainfo": {"classes": ["cat"]}, "pipeline": []}
        for part in ("train", "test")
    )
    repeated = {"dataset": {"type": "RepeatDataset", "times": 2, "dataset": train}}
    splits = remove_leaks(JOB, SCOPE, Splits(repeated, None, Part({"dataset": test}, None)))
    with in_scope(SCOPE):
        assert [path.stem for path in Contents(splits.train).paths] == ["0", "2", "4"]
    assert unseen(SCOPE, splits.test, splits.trained_on, "it") == splits.test
    with pytest.raises(ValueError, match="it trained on 3 of the 5 images"):
        unseen(SCOPE, Part({"dataset": train}, None), splits.trained_on, "it")


def test_the_fingerprint_follows_the_boxes_that_a_yaml_file_leads_to(tmp_path, write_classes):
    for path in write_classes(tmp_path, classes=1, images=3).glob("class0/*.png"):
        path.with_suffix(".txt").write_text("0 0.5 0.5 0.4 0.4")
    (yaml := tmp_path / "data.yaml").write_text("train: class0\nnames: [cat, dog]\n")
    loaders = {"train": {"dataset": {"type": "CocoFolderDataset", "data_root": str(yaml)}}}
    loaders["train"]["dataset"]["split"] = "all"
    digests = [check_data(SCOPE, loaders)]
    (tmp_path / "notes.json").write_text("{}")
    assert check_data(SCOPE, loaders) == digests[0]
    for row in "1 0.5 0.5 0.4 0.4", "1 0.5 0.5 0.4 0.5":
        (tmp_path / "class0/1.txt").write_text(row)
        digests.append(check_data(SCOPE, loaders))
    assert len({each.records for each in digests}) == 3


def test_a_detectors_preprocessing_has_its_normalisation_and_its_size():
    def preprocessing(config):
        meta = {"cfg": config_text(config.to_dict())}
        return JOB.preprocessing(Checkpoint(Path("a.pth"), {"meta": meta}))

    config = load_config("detection/grid_retinanet_coco")
    others = [
        overridden(config, {"model": {"data_preprocessor": {"mean": [1, 2, 3]}}}),
        load_config(
            "detection/grid_retinanet_coco", ["test_dataloader.dataset.pipeline.1.scale=(9,9)"]
        ),
    ]
    assert all(preprocessing(other) != preprocessing(config) for other in others)
    longer = overridden(config, {"train_cfg": {"max_epochs": 99}})
    assert preprocessing(longer) == preprocessing(config)
