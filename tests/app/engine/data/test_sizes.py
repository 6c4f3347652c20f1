import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image

import ensemble_plugins
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.data.framing import _suited_to
from ensemble_plugins.app.engine.data.images import image_transform
from ensemble_plugins.teachers.loading import load_teacher

TALL = {f"{part}_dataloader.dataset.size": (64, 32) for part in ("train", "test")}


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
@pytest.mark.parametrize("augment", ["none", "shift", "crop", {"scale": (0.4, 1.0)}])
def test_a_tall_input_keeps_a_tall_pictures_proportions(augment, crop_mode):
    pixels = np.zeros((400, 100, 3), np.uint8)
    pixels[185:215, 35:65] = 255
    transform = image_transform((128, 32), augment=augment, crop_mode=crop_mode)
    for _ in range(5):
        square = transform(Image.fromarray(pixels))[0] > 127
        assert square.shape == (128, 32)
        assert 0.6 < square.any(1).sum() / square.any(0).sum() < 1.6


def test_a_picture_is_long_only_against_the_input(tmp_path):
    Image.new("RGB", (64, 128)).save(path := tmp_path / "person.png")
    squashed = ["crop_mode" in _suited_to([path], size) for size in (64, (128, 64), (64, 128))]
    assert squashed == [True, False, True]


def test_a_pretrained_teacher_takes_its_students_shape(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **k: create(name, **k))
    teacher = load_teacher("test_vit.r160_in1k", (120, 60))
    assert (teacher.size, teacher.width) == ((128, 64), 64)


@pytest.mark.parametrize(
    ("job", "model"), [("classification", "test_vit"), ("retrieval", "test_resnet")]
)
def test_a_tall_input_holds_from_the_teacher_to_onnx(tiny, cli, job, model):
    tiny("teacher", job=job, model=model, options=TALL)
    tiny(job=job, model=model, teachers=["teacher/final.pth"], options=TALL)
    assert tuple(Checkpoint.read("run/final.pth").resizing["size"]) == (64, 32)
    cli("export", "run/final.pth", "export", "--onnx")
    session = onnxruntime.InferenceSession("export/model.onnx")
    keywords = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert session.get_inputs()[0].shape[1:] == keywords["input_size"] == [3, 64, 32]
    if job == "retrieval":
        cli("index", "export", "data", "gallery")
        (record,) = cli.lines("search", "gallery", photo := "data/class0/0.png")
        image = timm.data.create_transform(**keywords)(Image.open(photo))[None].numpy()
        vector = ensemble_plugins.load("run/final.pth").predict(photo)[0]["vector"]
        assert session.run(None, {"input": image})[0][0] == pytest.approx(vector, abs=1e-4)
        assert record["neighbours"][0]["score"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("classes", [0, 3])
def test_a_state_dict_may_have_a_tall_input(cli, classes):
    network = timm.create_model("test_vit", num_classes=classes, img_size=(64, 32))
    torch.save(network.state_dict(), "own.pth")
    cli("export", "own.pth", "out", "--model", "test_vit", "--model-kwargs", "img_size=(64,32)")
    config = json.loads(Path("out/config.json").read_text())
    assert config.get("pretrained_cfg", config)["input_size"] == [3, 64, 32]
