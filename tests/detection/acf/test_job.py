import json
import math
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.utils import register_all_modules
from mmengine.runner import Runner
from PIL import Image

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.cli import main
from ensemble_plugins.detection.acf.batches import FaceWindows
from ensemble_plugins.detection.acf.mining import HardNegativeMiningHook
from ensemble_plugins.io.faces.aflw import read_aflw

DEMO = "detection/acf_demo"
BRIEF = (
    *("train_dataloader.dataset.steps=2", "train_dataloader.dataset.share=0.05"),
    *("train_dataloader.dataset.random_negatives=20", "custom_hooks.0.images=3"),
    *("model.test_cfg.score_thr=1", "model.test_cfg.scales_per_octave=1"),
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("acf")
    assert main(["train", DEMO, "--work-dir", str(folder)]) == 0
    return folder


def test_the_demo_finds_faces_and_draws_its_pictures(run):
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["tpr@0.1fppi"] > 0.7
    assert metrics["continuous@100"] > metrics["unrefined/continuous@100"]
    assert metrics["feature_correlation"] > 0
    drawn = {path.stem for path in (run / "pictures").iterdir()}
    assert drawn == {"block_scores", "heat_maps", "templates"}


def test_the_export_needs_no_package_of_ours(cli, run, python, snippets, save_turned):
    save_turned(Image.open(run / "data/originalPics/fold09_00.jpg").resize((96, 110)), "photo.jpg")
    cli("export", run / "final.pth", "exported")
    (ours,) = cli.lines("predict", run / "final.pth", "photo.jpg")
    assert cli.lines("predict", "exported", "photo.jpg") == [ours]
    (code,) = (text for text in snippets("mmdet.md") if "init_detector" in text)
    done = python(f"{code}print(found.ellipses.tolist())", without=["ensemble_plugins"])
    ellipses = json.loads(done.stdout.splitlines()[-1])
    assert ellipses[0] == pytest.approx(ours["detections"][0]["ellipse"], abs=0.01)


def test_onnx_boxes_is_refused_by_name(cli, run):
    error = cli.error("export", run / "final.pth", "boxes", "--onnx-boxes")
    assert "cannot express PoseTemplates" in error


@pytest.mark.parametrize("persistent", [False, True])
def test_loader_workers_draw_new_batches_every_epoch(run, persistent):
    register_all_modules()
    loader = load_config(DEMO, BRIEF).train_dataloader
    loader.dataset.data_root = str(run / "data")
    loader.update(num_workers=1, persistent_workers=persistent)
    batches = Runner.build_dataloader(loader, seed=0)
    drawn = [batch["inputs"][0].float().sum().item() for _ in range(2) for batch in batches]
    assert len(set(drawn)) == 4


def test_the_export_detects_as_the_checkpoint_does(cli, run):
    image = run / "data/originalPics/fold09_00.jpg"
    cli("export", run / "final.pth", "export", "--onnx")
    assert not any("grid" in key for key in Checkpoint.read("export/model.pth").state_dict)
    (ours,) = cli.lines("predict", run / "final.pth", image, "--draw", "drawn")
    assert cli.lines("predict", "export/model.pth", image) == [ours]
    best = ours["detections"][0]
    detector = init_detector("export/config.py", "export/model.pth", device="cpu")
    found = inference_detector(detector, str(image)).pred_instances
    assert found.ellipses[0].tolist() == pytest.approx(best["ellipse"], abs=0.01)
    inferencer = DetInferencer(weights="export/model.pth", device="cpu", show_progress=False)
    assert inferencer(str(image))["predictions"][0]["bboxes"][0] == pytest.approx(best["box"])


def test_a_resumed_run_mines_the_same_windows(cli, run, monkeypatch):
    options = "--data", run / "data", "--cfg-options", *BRIEF, "checkpoint_seconds=0"
    mining = HardNegativeMiningHook.before_train_epoch

    def keep_a_copy(self, runner):
        if runner.epoch == 2 and not Path("cut").exists():
            shutil.copytree("whole", "cut")
        mining(self, runner)

    monkeypatch.setattr(HardNegativeMiningHook, "before_train_epoch", keep_a_copy)
    cli("train", DEMO, "--work-dir", "whole", *options)
    assert len(Checkpoint.read("cut/last.pth").content["miners"]) == 1
    cli("train", DEMO, "--work-dir", "cut", "--resume", *options)
    whole, resumed = (Checkpoint.read(f"{name}/final.pth").state_dict for name in ("whole", "cut"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("model.backbone.widths=[8,8,8]", "one kernel for each"),
        ("model.grid.loss=focal", "hinge, logistic"),
        ("model.test_cfg.min_face=0", "at least 8"),
        ("train_dataloader.dataset.share=5", "at most 1"),
        ("train_dataloader.dataset.min_face=500", "no face of 500"),
        ("train_dataloader.dataset.crops=0", "crops above 0"),
    ],
)
def test_a_bad_setting_is_named(cli, run, option, message):
    options = "--data", run / "data", "--cfg-options", *BRIEF, option
    assert message in cli.error("train", DEMO, *options)


@pytest.fixture
def aflw(tmp_path):
    (tmp_path / "flickr/0").mkdir(parents=True)
    for name in "ab":
        Image.effect_noise((120, 100), 40).save(tmp_path / f"flickr/0/{name}.jpg")
    with closing(sqlite3.connect(tmp_path / "aflw.sqlite")) as database:
        database.executescript("""
            CREATE TABLE FaceImages (file_id, filepath);
            CREATE TABLE Faces (face_id, file_id);
            CREATE TABLE FaceEllipse (face_id, x, y, ra, rb, theta);
            CREATE TABLE FacePose (face_id, roll, pitch, yaw);
            INSERT INTO FaceImages VALUES ('b.jpg', '0/b.jpg'), ('a.jpg', '0/a.jpg');
            INSERT INTO Faces VALUES (1, 'b.jpg'), (2, 'a.jpg'), (3, 'b.jpg');
            INSERT INTO FaceEllipse VALUES
                (1, 30, 50, 25, 17, 1.5), (2, 60, 50, 30, 20, -1.5), (3, 90, 50, 8, 5, 1.4);
            INSERT INTO FacePose VALUES (1, 0, 0.1, 0.7), (2, 0, 0.2, -0.3);
        """)
    return tmp_path


def test_aflws_faces_and_poses_become_windows(aflw):
    first, second = read_aflw(aflw)
    assert (first.path.name, first.ellipses.tolist()) == ("a.jpg", [[30, 20, -1.5, 60, 50]])
    assert second.yaws.tolist() == pytest.approx([0.7, math.nan], nan_ok=True)
    register_all_modules()
    settings = dict(load_config("detection/acf_grid_aflw").train_dataloader.dataset)
    settings.pop("type")
    settings["source_root"] = str(aflw)
    windows = FaceWindows(**settings | {"backgrounds": aflw / "flickr", "random_negatives": 20})
    assert windows.poses[:, 0].tolist() == pytest.approx([0.7] * 3)  # the other face is too small
    assert windows.poses[:, 1].rad2deg().tolist() == pytest.approx([-4, -39, 31], abs=12)
    assert len(windows.negatives) == 20


def test_a_damaged_aflw_is_named(aflw):
    (aflw / "flickr/0/b.jpg").unlink()
    with pytest.raises(FileNotFoundError, match=r"b\.jpg"):
        read_aflw(aflw)
    with closing(sqlite3.connect(aflw / "aflw.sqlite")) as database:
        database.executescript("UPDATE FaceEllipse SET ra = NULL WHERE face_id = 3")
    with pytest.raises(ValueError, match="face 3"):
        read_aflw(aflw)
    (aflw / "aflw.sqlite").write_text("not a database" * 20)
    with pytest.raises(ValueError, match="not AFLW's database"):
        read_aflw(aflw)
