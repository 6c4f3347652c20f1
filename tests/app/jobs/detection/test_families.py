"""mmdet's other families of detectors, each shrunk, from training to a prediction."""

import pickle
from pathlib import Path

import pytest
import torch
from mmengine import Config

from ensemble_plugins.app.engine.checkpoints.checkpoint import config_text
from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.engine.runner.hooks.saving import ResumableHook
from ensemble_plugins.app.jobs.detection.job import DetectionJob
from ensemble_plugins.app.stored.earlier_runs import follow_earlier_runs
from ensemble_plugins.io.shipped import find_config
from tests.app.jobs.detection.test_fine_tuning import configured, write_voc  # noqa: F401

JOB = DetectionJob()
FASTER = "faster_rcnn/faster-rcnn_r50_fpn_1x_coco"
RETINANET = "retinanet/retinanet_r50_fpn_1x_coco"
BRIEF = "--cfg-options", "train_cfg.max_epochs=1", "ema=None", "load_from=None"
SMALLER = {"num_layers": 1, "feedforward_channels": 16, "fc_out_channels": 16, "num": 16}
SMALLER |= {"num_queries": 20, "num_dn_queries": 4, "topk": 9, "max_per_img": 20}


def shrunk(name):
    """Write one of mmdet's configs with a narrow backbone, few layers and images of 64 px."""
    config = Config.fromfile(find_config(f"mmdet::{name}")).to_dict()
    backbone, neck = config["model"]["backbone"], config["model"].get("neck")
    backbone["init_cfg"] = None
    if backbone["type"] == "ResNet":
        narrower = 8 * (4 if backbone["depth"] > 34 else 1)
        backbone.update(depth=18, base_channels=8, stem_channels=8)
        widths = neck["in_channels"]
        is_one = isinstance(widths, int)
        neck["in_channels"] = widths // narrower if is_one else [w // narrower for w in widths]
    for node in nested_dicts(config["model"]):
        node.update({key: SMALLER[key] for key in node.keys() & SMALLER.keys()})
    for step in nested_dicts([config["train_dataloader"], config["test_dataloader"]]):
        step.update(dict.fromkeys(step.keys() & {"scale", "size"}, (64, 64)))
        step.update({"scales": [(64, 64)]} if "scales" in step else {})
        step.update({"crop_size": (64, 64)} if step.get("crop_size") else {})
    Path("small.py").write_text(config_text(config))
    return "small.py"


@pytest.fixture
def data(cli, write_voc):  # noqa: F811
    return "--data", write_voc(Path("data"))


@pytest.mark.parametrize(
    "name",
    [
        FASTER,
        "dino/dino-4scale_r50_8xb2-12e_coco",
        "centernet/centernet_r18_8xb16-crop512-140e_coco",
        "ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco",
    ],
)
def test_a_family_trains_tests_exports_and_predicts(cli, data, name):
    trained = cli.json("train", shrunk(name), *data, "--work-dir", "run", *BRIEF)
    assert trained["flops"] > trained["parameters"] > 0
    tested = cli.json("test", "run/final.pth", "run/final.pth", *data)
    assert tested["coco/bbox_mAP"] == trained["coco/bbox_mAP"]
    cli("export", "run/final.pth", "export")
    found = [
        cli.lines("predict", model, "data/test/3.jpg") for model in ("run/final.pth", "export")
    ]
    assert found[0] == found[1]
    assert found[0][0]["detections"]


def test_a_second_stage_has_room_for_a_crowd(tmp_path, write_voc):  # noqa: F811
    crowd = [("a", x, y, x + 30, y + 30) for x in range(0, 480, 40) for y in range(0, 480, 40)]
    config = configured(
        f"mmdet::{FASTER}", write_voc(tmp_path, (480, 480), crowd), {"load_from": None}
    )
    assert config.model.test_cfg.rcnn.max_per_img == 288
    assert config.model.test_cfg.rpn.max_per_img == 2880
    assert config.amp == "auto"


def test_a_count_that_fails_costs_no_score(cli, tiny, monkeypatch):
    monkeypatch.setattr("ensemble_plugins.app.engine.stages.evaluate.count_flops", None)
    arguments = "--data", "data", "--seeds", 2, "--cfg-options", "train_cfg.max_epochs=1"
    with pytest.warns(UserWarning, match="operations were not counted"):
        assert "baseline" in cli("compare", "classification/split_head_demo", *arguments)


def test_a_config_without_published_weights_is_not_fine_tuned_from_random_ones(cli, data):
    nano = "mmdet::yolox/yolox_nano_8xb8-300e_coco.py"
    assert "published no weights for yolox_nano" in cli.error("train", nano, *data)
    assert JOB.adapt(load_config(nano), data[1], ["load_from"]).load_from is None
    objects365 = load_config("mmdet::objects365/retinanet_r50_fpn_1x_objects365v1.py")
    assert "obj365v1" in JOB.adapt(objects365, data[1], []).load_from


def test_mmdets_own_flags_are_taken(cli, data, monkeypatch):
    def note(hook, runner):
        rates.append(runner.optim_wrapper.param_groups[0]["initial_lr"])

    rates = []
    monkeypatch.setattr(ResumableHook, "before_train", note)
    launch = "--launcher", "pytorch", *data
    scaled = "--auto-scale-lr", *BRIEF, "auto_scale_lr.base_batch_size=8", "checkpoint_seconds=0"
    train = "train", "--resume", shrunk(RETINANET), *launch, *scaled, "model.test_cfg.score_thr=0"
    cli(*train, "--work-dir", "run")
    assert rates == pytest.approx([2.5e-4 * 2 / 8])
    assert "load_from=FILE" in cli.error("train", "small.py", "--resume", "run/final.pth")

    test = "test", "run/final.pth", "run/final.pth", *launch, "--overwrite", "--work-dir", "tested"
    cli(*test, "--out", "plain.pkl", "--show-dir", "drawn")
    assert len([*Path("tested").glob("*/drawn/3.jpg")]) == 1
    assert "already exists" in cli.error(*test, "--out", "plain.pkl")
    assert "already exists" in cli.error(*test, "--show-dir", Path("data/test").absolute())
    cli(*test, "--out", "mirrored.pkl", "--tta")
    plain, mirrored = (
        pickle.loads(Path(f"{name}.pkl").read_bytes())[0]["pred_instances"]["bboxes"]
        for name in ("plain", "mirrored")
    )
    (predicted,) = cli.lines("predict", "run/final.pth", "data/test/3.jpg")
    torch.testing.assert_close(plain, torch.tensor([d["box"] for d in predicted["detections"]]))
    assert not torch.equal(plain, mirrored)


def test_yolox_merges_on_data(cli, data):
    one = cli.json(
        "train", shrunk("yolox/yolox_nano_8xb8-300e_coco"), *data, "--work-dir", "run", *BRIEF
    )
    merged = cli.json("merge", "run/final.pth", "run/final.pth", *data, "--work-dir", "merged")
    assert merged["flops"] == one["flops"]
    assert "coco/bbox_mAP" in merged


def test_a_run_that_began_without_mixed_precision_goes_on_without(cli, data):
    Path("run").mkdir()
    Path("run/settings.json").write_text('{"train_dataloader": {}, "format_version": 2}')
    config = JOB.adapt(load_config(f"mmdet::{RETINANET}"), data[1], [])
    assert config.amp == "auto"
    follow_earlier_runs(config, Path("run"))
    assert "amp" not in config
