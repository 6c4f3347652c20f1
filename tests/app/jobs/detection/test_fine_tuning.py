"""mmdet's own configs and checkpoints, and the settings that follow the data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.registry import DATASETS, MODELS
from mmdet.utils import register_all_modules
from mmengine import Config

import ensemble_plugins
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint, config_text
from ensemble_plugins.app.engine.compare.arms import arms_of
from ensemble_plugins.app.engine.config.editing import nested_dicts, set_data_root
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.jobs.detection.fine_tuning import set_baseline
from ensemble_plugins.app.jobs.detection.job import DetectionJob
from ensemble_plugins.detection import CocoFolderMetric
from ensemble_plugins.io.shipped import find_config

JOB = DetectionJob()
RTMDET = "mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py"
OBJECT = (
    "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    "</bndbox></object>"
)
BRIEF = {"train_cfg.max_epochs": 1, "ema": None}


@pytest.fixture(scope="module")
def write_voc(photo):
    def write(root, size=(96, 64), objects=(("a", 8, 4, 38, 50), ("b", 50, 20, 90, 60))):
        text = "".join(OBJECT.format(*each) for each in objects)
        for number, part in enumerate(["train", "train", "val", "test"]):
            (root / part).mkdir(parents=True, exist_ok=True)
            photo(*size, number).save(root / part / f"{number}.jpg")
            (root / part / f"{number}.xml").write_text(f"<annotation>{text}</annotation>")
        return root

    return write


def configured(name, data, options=(), trained=None):
    config = load_config(str(name), options, lambda given, keys: JOB.adapt(given, data, keys))
    set_data_root(config, data)
    JOB.configure(config, trained)
    return config


def write_checkpoint(path, config, weights=None):
    meta = {"cfg": config_text(config.to_dict()), "dataset_meta": {"classes": ["a", "b"]}}
    torch.save({"meta": meta, "state_dict": weights or {}}, path)
    return path


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, write_voc):
    """Fine-tune a checkpoint of RTMDet for COCO, narrowed and at 64 px, at a rate of 0."""
    folder, config = tmp_path_factory.mktemp("tuned"), Config.fromfile(find_config(RTMDET))
    config.model.backbone.update(widen_factor=0.125, init_cfg=None)
    config.model.neck.update(in_channels=[32, 64, 128], out_channels=16)
    config.model.bbox_head.update(in_channels=16, feat_channels=16)
    for step in nested_dicts([config.custom_hooks, config.test_dataloader]):
        step.update(dict.fromkeys(step.keys() & {"scale", "size", "crop_size"}, (64, 64)))
    register_all_modules()
    start = write_checkpoint(folder / "coco.pth", config, MODELS.build(config.model).state_dict())
    options = BRIEF | {"optim_wrapper.optimizer.lr": 0}
    data = write_voc(folder / "data")
    ensemble_plugins.train(start, data=data, work_dir=folder / "run", cfg_options=options)
    return folder


def test_a_checkpoint_keeps_every_weight_but_the_classifiers(tuned):
    start, final = (Checkpoint.read(tuned / name) for name in ("coco.pth", "run/final.pth"))
    assert final.classes == ["a", "b"]
    assert final.state_dict.keys() == start.state_dict.keys()
    learnt = (key for key in final.state_dict if key.endswith(("weight", "bias")))
    changed = {key for key in learnt if not final.state_dict[key].equal(start.state_dict[key])}
    assert changed == {key for key in final.state_dict if ".rtm_cls." in key}


def test_a_detector_teaches_on_unlabelled_images_but_on_none_that_are_held_out(cli, tuned, photo):
    shutil.copytree(tuned / "data", "more")
    photo(96, 64, 3).save("more/copy.png")
    photo(96, 64, 9).save("more/new.png")
    flags = "--data", tuned / "data", "--teacher", tuned / "run/final.pth", "--unlabelled", "more"
    options = "--cfg-options", *(f"{key}={value}" for key, value in BRIEF.items())
    metrics = cli.json("train", tuned / "coco.pth", "--work-dir", "run", *flags, *options)
    stock = json.loads((tuned / "run/metrics.json").read_text())
    assert [metrics[key] - stock[key] for key in ("flops", "parameters")] == [0, 0]
    trained = Checkpoint.read("run/final.pth")
    assert any(key.startswith("projections.") for key in trained.state_dict)
    step = trained.config["train_dataloader"]["dataset"]["pipeline"][-1]
    assert list(map(Path, step["leave_out"])) == [Path("copy.png"), Path("test/3.jpg")]
    cli("export", "run/final.pth", "export")
    assert Checkpoint.read("export/model.pth").config["model"]["type"] == "RTMDet"


@pytest.mark.parametrize(
    "name",
    [
        RTMDET,
        "mmdet::yolox/yolox_tiny_8xb8-300e_coco",
        "mmdet::ssd/ssd300_coco.py",
        "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py",
    ],
)
def test_a_stock_config_gets_the_data_its_weights_and_a_baseline(tuned, name):
    adapted = JOB.adapt(load_config(name), tuned / "data", [])
    assert Path(name).stem.split("_")[0] in adapted.load_from.rpartition("/")[2]
    config = configured(name, tuned / "data", {"load_from": None, "train_cfg.max_epochs": 7})
    assert (config.model.bbox_head.num_classes, config.train_cfg.max_epochs) == (2, 7)
    register_all_modules()
    assert DATASETS.build(config.train_dataloader.dataset)[0]["inputs"].shape[0] == 3
    set_baseline(config)
    arms = arms_of(config)
    for arm in arms.values():
        JOB.configure(arm, None)
    assert arms["ensemble"].model.type == "TaughtDetector"
    assert arms["baseline"].model == config.model


@pytest.mark.parametrize(
    ("name", "rate", "backbones_share"),
    [
        (RTMDET, 1e-3, 0.25),
        ("mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", 2.5e-4, 1),
        ("mmdet::detr/detr_r50_8xb2-150e_coco.py", 2.5e-4, 0.1),
    ],
)
def test_only_a_dense_detectors_head_gets_the_higher_rate(tuned, name, rate, backbones_share):
    wrapper = JOB.adapt(load_config(name), tuned / "data", []).optim_wrapper
    groups = (wrapper.paramwise_cfg or {}).get("custom_keys", {})
    assert wrapper.optimizer.lr == rate
    assert groups.get("backbone", {"lr_mult": 1})["lr_mult"] == backbones_share


def test_a_config_that_reads_the_data_keeps_its_own_recipe(tmp_path):
    (tmp_path / "annotations").mkdir()
    for count, kept in (80, True), (3, False):
        for part in "train", "val":
            text = json.dumps({"categories": [{}] * count})
            (tmp_path / f"annotations/instances_{part}2017.json").write_text(text)
        config = load_config(RTMDET)
        assert (JOB.adapt(config, tmp_path, []) is config) == kept


def test_a_checkpoint_keeps_its_memory_layout_and_no_other_hook(tuned, tmp_path):
    config = Config(Checkpoint.read(tuned / "coco.pth").config)
    config.custom_hooks += [{"type": "os.mkdir"}, {"type": "ChannelsLastHook"}]
    starts = tuned / "coco.pth", write_checkpoint(tmp_path / "fast.pth", config)
    hooks = [
        JOB.adapt(Config({"load_from": str(p)}), tuned / "data", []).custom_hooks for p in starts
    ]
    assert hooks == [[], [{"type": "ChannelsLastHook"}]]


def test_a_checkpoint_names_no_code_to_run(cli, tuned):
    config = Config(Checkpoint.read(tuned / "coco.pth").config)
    config.test_dataloader.dataset.pipeline.insert(1, {"type": "os.mkdir", "path": "marker"})
    error = cli.error("train", write_checkpoint("bad.pth", config), "--data", tuned / "data")
    assert "'os.mkdir'" in error
    assert not Path("marker").exists()


def test_another_backbone_gets_the_strides_of_the_stock_one():
    config = load_config("detection/grid_demo")
    JOB.set_model(config, "test_vit")
    backbone = config.model.backbone
    assert (backbone.strides, config.model.neck.in_channels) == ([8, 16], None)
    maps = MODELS.build(backbone)(torch.zeros(1, 3, 64, 96))
    assert [each.shape[2:] for each in maps] == [(8, 12), (4, 6)]


OURS = "detection/grid_retinanet_coco"
SMALL = {"model.backbone.model_name": "test_resnet"}


def test_size_anchors_and_caps_follow_the_data_and_a_test_follows_the_training(tmp_path, write_voc):
    crowd = [("a", x, y, x + 30, y + 30) for x in range(0, 480, 40) for y in range(0, 480, 40)]
    data = write_voc(tmp_path / "small", (800, 480), [*crowd, ("b", 0, 0, 400, 200)])
    config = configured(OURS, data, SMALL)
    assert config.test_dataloader.dataset.pipeline[1].scale == (640, 640)  # 30 px become 24
    assert config.train_dataloader.dataset.pipeline[3].crop_size == (512, 512)
    assert (config.train_cfg.max_epochs, config.model.test_cfg.max_per_img) == (96, 290)
    register_all_modules()
    levels = MODELS.build(config.model.bbox_head).prior_generator.base_anchors
    sizes = torch.cat(levels)[:, 2:].prod(1).sqrt() * 2
    assert [sizes.min(), sizes.max()] == pytest.approx([24, 0.8 * (400 * 200) ** 0.5], rel=0.01)

    trained = Checkpoint.read(write_checkpoint(tmp_path / "trained.pth", config))
    tested = configured(OURS, write_voc(tmp_path / "large"), SMALL, trained)
    assert tested.model == config.model
    assert tested.test_dataloader.dataset.pipeline == config.test_dataloader.dataset.pipeline


def test_every_object_of_a_crowded_photo_is_scored():
    corners = 20.0 * np.indices((12, 12)).reshape(2, -1).T
    boxes = np.hstack([corners, corners + 10])
    found = {"bboxes": torch.tensor(boxes), "scores": torch.rand(144), "labels": torch.zeros(144)}
    found["labels"] = found["labels"].long()
    objects = [{"bbox": box, "bbox_label": 0} for box in boxes.tolist()]
    metric = CocoFolderMetric()
    metric.dataset_meta = {"classes": ("a",)}
    sample = {"img_id": 0, "ori_shape": (240, 240), "instances": objects, "pred_instances": found}
    metric.process(None, [sample])
    assert set(metric.evaluate(1).values()) == {1}
