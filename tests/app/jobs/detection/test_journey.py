"""Image files through train, test, predict and each export, with unusual preprocessing."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ensemble_plugins
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.detection import CocoFolderMetric

CONFIG = "detection/grid_retinanet_coco"
MEAN, STD = (0.2, 0.6, 0.4), (0.5, 0.1, 0.3)
OPTIONS = {
    "amp": False,
    "train_cfg.max_epochs": 1,
    "param_scheduler": None,
    "model.backbone.model_name": "test_resnet",
    "model.backbone.pretrained": False,
    "model.neck.out_channels": 16,
    "model.bbox_head.in_channels": 16,
    "model.bbox_head.feat_channels": 16,
    "model.test_cfg.score_thr": 0,
    "model.test_cfg.max_per_img": 3,
    "train_dataloader.dataset.pipeline.2.scale": (64, 64),
    "test_dataloader.dataset.pipeline.1.scale": (64, 48),
    "test_dataloader.dataset.pipeline.1.keep_ratio": False,
    "test_cfg.shares": [],
}
OVERLAY = {"model.backbone.model_kwargs": {"pretrained_cfg_overlay": {"mean": MEAN, "std": STD}}}
XML = """<annotation><size><width>64</width><height>96</height></size><object><name>{}</name>
<bndbox><xmin>8</xmin><ymin>4</ymin><xmax>38</xmax><ymax>70</ymax></bndbox></object></annotation>"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, photo, save_turned):
    """Train on a Pascal VOC folder whose test photos are stored on their sides."""
    folder = tmp_path_factory.mktemp("journey")
    for part, count in ("train", 4), ("test", 2):
        (folder / "data" / part).mkdir(parents=True)
        for number in range(count):
            save_turned(photo(64, 96, number), folder / f"data/{part}/{number}.jpg")
            (folder / f"data/{part}/{number}.xml").write_text(XML.format("ab"[number % 2]))
    arguments = {"data": folder / "data", "work_dir": folder / "run", "device": "cpu"}
    ensemble_plugins.train(CONFIG, cfg_options=OPTIONS | OVERLAY, **arguments)
    return folder


def flags(options):
    return "--cfg-options", *(f"{key}={value}".replace(" ", "") for key, value in options.items())


def rows(detections):
    return np.array([[*each["box"], 100 * each["score"]] for each in detections])


def test_a_timm_backbone_gets_its_own_mean_and_deviation(run):
    stored = Checkpoint.read(run / "run/final.pth").config["model"]["data_preprocessor"]
    np.testing.assert_allclose([stored["mean"], stored["std"]], 255 * np.array([MEAN, STD]))


def test_test_predict_and_each_export_give_the_same_boxes(cli, run, python, snippets, monkeypatch):
    model, photo = run / "run/final.pth", run / "data/test/0.jpg"
    expected = rows(cli.lines("predict", model, photo)[0]["detections"])
    assert len(expected) == 3
    answers, process = {}, CocoFolderMetric.process

    def record(self, batch, samples):
        found = samples[0]["pred_instances"]
        answers.setdefault("test", np.column_stack([found["bboxes"], 100 * found["scores"]]))
        process(self, batch, samples)

    monkeypatch.setattr(CocoFolderMetric, "process", record)
    cli("test", CONFIG, model, "--data", run / "data", *flags(OPTIONS))  # without the overlay
    cli("export", model, "written", "--onnx-boxes")
    Path("written").rename("exported")
    answers["folder"] = rows(cli.lines("predict", "exported", photo)[0]["detections"])

    shutil.copyfile(photo, "photo.jpg")
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    for call, absent, report in (
        ("init_detector", (), "found.bboxes.tolist(), found.scores.tolist()"),
        ("onnxruntime", ("torch", "mmdet", "cv2"), "boxes.tolist(), scores.tolist()"),
    ):
        (code,) = (text for text in snippets("mmdet.md") if call in text)
        code += f"import json; print(json.dumps([{report}]))"
        done = python(code, without=["ensemble_plugins", *absent], env=environment)
        boxes, scores = json.loads(done.stdout.splitlines()[-1])
        answers[call] = np.column_stack([boxes, 100 * np.array(scores)])
    assert len(answers) == 4
    for name, answer in answers.items():
        np.testing.assert_allclose(answer, expected, atol=2e-3, err_msg=name)


def test_a_size_that_the_data_lacks_has_no_score(run):
    metrics = json.loads((run / "run/metrics.json").read_text())
    assert "coco/bbox_mAP_l" not in metrics
    assert metrics["coco/bbox_mAP_m"] >= 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<width>64</width><height>96", "<width>96</width><height>64", "EXIF"),
        ("64</width><height>96", "640</width><height>960", "0.xml gives"),
        ("</name>", "</name><difficult>1</difficult>", "data/test has no boxes"),
    ],
)
def test_bad_test_annotations_stop_the_run_before_training(cli, run, old, new, message):
    shutil.copytree(run / "data", "data")
    for file in Path("data/test").glob("*.xml"):
        file.write_text(file.read_text().replace(old, new))
    arguments = "--data", "data", "--work-dir", "run", *flags(OPTIONS)
    assert message in cli.error("train", CONFIG, *arguments)
    assert not list(Path().glob("run/*.pth"))


def test_a_photo_that_scales_to_nothing_is_named(cli, run):
    shutil.copytree(run / "data", "data")
    Image.new("RGB", (900, 1)).save("data/test/thin.png")
    Path("data/test/thin.xml").write_text("<annotation/>")
    options = OPTIONS | {"test_dataloader.dataset.pipeline.1.keep_ratio": True}
    arguments = "--data", "data", "--work-dir", "run", *flags(options)
    assert "thin.png, which is 900 x 1" in cli.error("train", CONFIG, *arguments)
    assert not list(Path().glob("run/*.pth"))


@pytest.mark.parametrize("head", ["fcos", "atss", "rtmdet"])
def test_the_other_heads_configs_train_on_the_same_folder(cli, run, head):
    options = OPTIONS | {"train_dataloader.dataset.pipeline.2.scale": (128, 128)}
    arguments = "--data", run / "data", "--work-dir", "run", *flags(options)
    assert "coco/bbox_mAP" in cli.json("train", f"detection/grid_{head}_coco", *arguments)
    assert "loss_grid" in min(Path("run").glob("*/*.log")).read_text("utf-8")
