import json
import logging
import multiprocessing
import random
import shutil
from pathlib import Path

import cv2
import mmengine.device.utils
import numpy as np
import pytest
import torch
from mmengine import DefaultScope, MMLogger
from PIL import Image

import ensemble_plugins

HOSTS = ["timm", "pytorch_metric_learning", "faiss", "mmengine", "mmcv", "mmdet"]


def test_naming_the_functions_needs_no_host(python):
    code = "from ensemble_plugins import *; print(load.__name__, train.__name__, distil.__name__)"
    assert python(code, without=HOSTS).stdout == "load train distil\n"


def process_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cudnn.deterministic,
        mmengine.device.utils.DEVICE,
        DefaultScope.get_current_instance(),
        list(MMLogger._instance_dict),
        multiprocessing.get_start_method(allow_none=True),
        cv2.getNumThreads(),
        logging.getLogger("torch.onnx").level,
    )


def test_the_functions_leave_the_process_as_it_was(tiny, monkeypatch):
    monkeypatch.setattr("ctypes.CDLL.mallopt", pytest.fail, raising=False)
    monkeypatch.setattr(mmengine.device.utils, "DEVICE", "the user's")
    before = process_state()
    metrics = tiny(options={"randomness.deterministic": True})
    assert metrics == json.loads((metrics.work_dir / "metrics.json").read_text())
    ensemble_plugins.export("run/final.pth", "export")
    ensemble_plugins.load("export").predict("data/class0")
    with pytest.raises(ValueError, match="nonsense"):
        tiny("other", options={"model.ensemble.diversity": "nonsense"})
    assert process_state() == before


def test_the_manuals_snippet_runs(cli, tmp_path, write_classes, snippets):
    write_classes(tmp_path / "my_photos", images=3)
    Image.new("RGB", (40, 30)).save("photo.jpg")
    names = {}
    exec(next(code for code in snippets("cli.md") if "ensemble_plugins.train" in code), names)
    assert [len(record["top"]) for record in names["records"]] == [3]


def test_a_classifier_takes_files_and_pictures_with_a_top_k_and_a_threshold(cli, demo_run):
    run, exif = demo_run("classification"), Image.Exif()
    exif[0x0112] = 6
    digit = next((run / "data/test/7").iterdir())
    Image.open(digit).rotate(90).save("turned.png", exif=exif)
    model = ensemble_plugins.load(run / "final.pth")
    (record,) = model.predict(digit)
    assert [record] == cli.lines("predict", run / "final.pth", digit)
    assert list(record) == ["path", "label", "score"]
    assert model.predict([Image.open("turned.png")]) == [{**record, "path": None}]

    top = model.predict(digit, top_k=99)[0]["top"]
    scores = [item["score"] for item in top]
    assert (len(top), sum(scores)) == (10, pytest.approx(1, abs=1e-5))
    assert scores == sorted(scores, reverse=True)
    assert model.predict(digit, top_k=5, threshold=scores[1])[0]["top"] == top[:2]
    unsure = cli.lines("predict", run / "final.pth", digit, "--threshold", 1.1, "--draw", "drawn")
    assert unsure == [{**record, "label": None}]


def test_a_detectors_boxes_are_cut_by_top_k_and_threshold(demo_run):
    run = demo_run("detection")
    model, image = ensemble_plugins.load(run / "final.pth"), min(run.rglob("*.jpg"))
    boxes = model.predict(image)[0]["detections"]
    assert len(boxes) > 2
    assert model.predict(image, top_k=2)[0]["detections"] == boxes[:2]
    assert model.predict(image, threshold=boxes[1]["score"])[0]["detections"] == boxes[:2]


@pytest.mark.parametrize("job", ["classification", "retrieval", "detection"])
@pytest.mark.parametrize("size", [(1, 1), (1, 900), (900, 1)])
def test_any_shape_gives_an_answer_or_the_name_of_the_file(tmp_path, demo_run, job, size):
    Image.new("RGB", size).save(path := tmp_path / "odd.png")
    try:
        said = ensemble_plugins.load(demo_run(job) / "final.pth").predict(path)[0]["path"]
    except ValueError as error:
        said = str(error)
    assert str(path) in said


def test_an_export_that_is_damaged_or_newer_is_refused(cli, demo_run):
    description = ensemble_plugins.export(demo_run("classification") / "final.pth", "export")
    shutil.copytree("export", "newer")
    Path("newer/export.json").write_text(json.dumps({**description, "format_version": 2}))
    with open("export/model.safetensors", "r+b") as file:
        file.seek(50_000)
        file.write(bytes(4096))
    assert "upgrade ensemble-plugins" in cli.error("predict", "newer", "a.png")
    assert "model.safetensors is missing, damaged" in cli.error("predict", "export", "a.png")
