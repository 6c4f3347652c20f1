"""What the job makes of a config, and of the data that it names."""

import json

import pytest
import torch
from mmdet.registry import DATASETS
from mmdet.utils import register_all_modules
from mmengine import Config
from PIL import Image

from ensemble_plugins.app.engine.config.editing import nested_dicts, set_data_root
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.jobs.detection.job import DetectionJob
from ensemble_plugins.detection import CocoFolderDataset, CocoFolderMetric, FDDBDataset
from ensemble_plugins.io.shipped import shipped_configs

JOB = DetectionJob()
IMAGENET = {"mean": [123.675, 116.28, 103.53], "std": [58.395, 57.12, 57.375], "bgr_to_rgb": True}
CAFFE = {"mean": [103.53, 116.28, 123.675], "std": [1, 1, 1], "bgr_to_rgb": False}
HALVES = {"mean": [127.5] * 3, "std": [127.5] * 3, "bgr_to_rgb": True}
OWN = {"mean": [1, 2, 3], "std": [4, 5, 6]}


def write_part(root, part, size=(64, 96), box=(8, 60, 30, 30)):
    Image.new("RGB", (64, 96)).save(root / f"{part}.png")
    image = {"id": 1, "file_name": f"{part}.png", "width": size[0], "height": size[1]}
    boxes = [{"id": 1, "image_id": 1, "category_id": 1, "bbox": box, "area": 9}] if box else []
    content = {"images": [image], "annotations": boxes, "categories": [{"id": 1, "name": "a"}]}
    (root / f"{part}.json").write_text(json.dumps(content))


@pytest.fixture
def stock_config(tmp_path):
    """Return a config whose data sets are mmdet's own."""
    config = Config({"model": {}})
    for part in ("train", "val", "test"):
        write_part(tmp_path, part)
        dataset = {"type": "CocoDataset", "data_root": str(tmp_path), "ann_file": f"{part}.json"}
        dataset |= {"data_prefix": {"img": ""}, "metainfo": {"classes": ["a"]}, "pipeline": []}
        config[f"{part}_dataloader"] = {"dataset": dataset | {"test_mode": part != "train"}}
    return config


def test_no_shipped_retinanet_has_deep_supervision():
    for name in (name for name in shipped_configs() if "retinanet" in name):
        assert not any(
            node.get("deep_supervision") for node in nested_dicts(load_config(name).to_dict())
        )


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("test_resnet", IMAGENET, HALVES),
        ("test_resnet", CAFFE, HALVES),
        ("test_resnet", OWN, OWN),
        ("resnet10t", IMAGENET, IMAGENET),
    ],
)
def test_only_an_inherited_normalisation_becomes_the_backbones(name, given, expected):
    backbone = {"type": "TimmBackbone", "model_name": name}
    config = Config({"model": {"backbone": backbone, "data_preprocessor": dict(given)}})
    JOB.configure(config, None)
    assert config.model.data_preprocessor == expected


def training_images(config):
    config.all_data = True
    JOB.configure(config, None)
    register_all_modules()
    return len(DATASETS.build(config.train_dataloader.dataset))


def test_all_data_reads_every_part(stock_config, tmp_path):
    assert training_images(stock_config) == 3
    ours = load_config("detection/grid_retinanet_coco", ["model.backbone.model_name=test_resnet"])
    set_data_root(ours, tmp_path)
    assert training_images(ours) == 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"size": (96, 64)}, r"test\.json gives .*test\.png as 96 x 64"),
        ({"size": (640, 960)}, "as 640 x 960, but upright it is 64 x 96"),
        ({"box": None}, r"test\.json has no boxes"),
        ({"box": (60, 8, 30, 30)}, r"mostly outside .*test\.png"),
        ({"box": (0.8, 0.5, 0.4, 0.1)}, "in pixels"),
    ],
)
def test_a_fault_is_named_in_our_data_sets_and_in_mmdets(stock_config, tmp_path, fault, message):
    write_part(tmp_path, "test", **fault)
    with pytest.raises(ValueError, match=message):
        JOB.configure(stock_config, None)
    with pytest.raises(ValueError, match=message):
        CocoFolderDataset(str(tmp_path), "test", [{"type": "LoadImageFromFile"}])


def test_a_pipeline_that_ignores_exif_may_state_the_stored_size(
    stock_config, tmp_path, save_turned
):
    write_part(tmp_path, "test", size=(96, 64), box=(60, 8, 30, 30))
    save_turned(Image.new("RGB", (64, 96)), tmp_path / "test.png")
    with pytest.raises(ValueError, match="EXIF"):
        JOB.configure(stock_config, None)
    load = {"type": "LoadImageFromFile", "color_type": "color_ignore_orientation"}
    stock_config.test_dataloader.dataset.pipeline = [load]
    JOB.configure(stock_config, None)


def test_faces_of_a_larger_photo_are_refused_though_fddb_states_no_size(tmp_path):
    (tmp_path / "FDDB-folds").mkdir()
    (tmp_path / "originalPics").mkdir()
    Image.new("L", (64, 96)).save(tmp_path / "originalPics/a.jpg")
    (tmp_path / "FDDB-folds/FDDB-fold-08-ellipseList.txt").write_text("a\n1\n90 60 1.5 320 480 1")
    with pytest.raises(ValueError, match=r"a\.jpg, which upright is 64 x 96"):
        FDDBDataset(str(tmp_path), "val")


def test_each_class_that_the_test_has_is_scored():
    metric = CocoFolderMetric()
    metric.dataset_meta = {"classes": ("found", "missed", "absent")}
    found = {"bboxes": torch.tensor([[0.0, 0, 9, 9]]), "scores": torch.ones(1)}
    found["labels"] = torch.zeros(1, dtype=torch.long)
    objects = [{"bbox": [0, 0, 9, 9], "bbox_label": label} for label in (0, 1)]
    sample = {"img_id": 0, "ori_shape": (20, 20), "instances": objects, "pred_instances": found}
    metric.process(None, [sample])
    keys = "mAP", "mAP_50", "mAP_75", "mAP_s"
    assert metric.evaluate(1) == {f"coco/bbox_{key}": 0.5 for key in keys}
    assert metric.per_class == {"found": 1, "missed": 0}
