"""What single families of mmdet's detectors need, and the flags of its scripts."""

import pickle
from pathlib import Path

import pytest
import torch

from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.engine.runner.hooks.saving import ResumableHook
from ensemble_plugins.app.jobs.detection.job import DetectionJob
from ensemble_plugins.app.stored.earlier_runs import follow_earlier_runs
from tests.app.jobs.detection.test_contract import BRIEF, shrunk
from tests.app.jobs.detection.test_fine_tuning import configured, write_voc  # noqa: F401

JOB = DetectionJob()
FASTER = "faster_rcnn/faster-rcnn_r50_fpn_1x_coco"
RETINANET = "retinanet/retinanet_r50_fpn_1x_coco"


@pytest.fixture
def data(cli, write_voc):  # noqa: F811
    return "--data", write_voc(Path("data"))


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
    assert len(mirrored) > len(plain) == 100  # the cap is on each view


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
