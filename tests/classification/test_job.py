import json
import shutil

import pytest
import torch
from PIL import Image

from ensemble_plugins.classification import member_outputs
from ensemble_plugins.classification.trained import load_trained
from ensemble_plugins.engine.checkpoint import Checkpoint

RUN_EXPORT = """
import timm, torch
model = timm.create_model("local-dir:export", pretrained=True).eval()
images, expected = torch.load("expected.pt")
assert model.pretrained_cfg["label_names"] == list("0123456789")
print((model(images) - expected).abs().max().item())
"""
ONE_EPOCH = "--cfg-options", "train_cfg.max_epochs=1"


@pytest.fixture
def model(demo_run):
    return demo_run("classification") / "final.pth"


def test_the_export_loads_in_stock_timm(cli, python, model):
    cli("export", model, "export", "--onnx")
    images = torch.randn(3, 3, 32, 32)
    members = member_outputs(load_trained(Checkpoint.read(model)).network, images).members
    torch.save((images, members.mean(0).detach()), "expected.pt")
    assert float(python(RUN_EXPORT, without=["ensemble_plugins"]).stdout) < 1e-4
    assert "already exists" in cli.error("export", model, "export")


def test_predict_agrees_with_the_measured_accuracy(cli, model):
    records = cli.lines("predict", model, model.parent / "data/test")
    right = [record["label"] == record["path"].split("/")[-2] for record in records]
    accuracy = json.loads((model.parent / "metrics.json").read_text())["accuracy"]
    assert sum(right) / len(right) == pytest.approx(accuracy, abs=1e-3)
    assert accuracy > 0.5


def test_an_untidy_folder_trains(cli, tmp_path, write_classes):
    root = write_classes(tmp_path / "my photos")
    for name in ("empty", ".hidden", "café <b>$x$"):
        (root / name).mkdir()
    Image.new("CMYK", (50, 20)).save(root / "café <b>$x$/only one.JPG")
    Image.new("I;16", (9, 9)).save(root / "class0/deep.png")
    Image.new("LA", (9, 9)).save(root / "class1/alpha.webp")
    (root / "class2/Thumbs.db").write_bytes(b"stray")
    cli(
        "compare",
        "classification/demo",
        "--data",
        root,
        "--seeds",
        1,
        "--work-dir",
        "run",
        *ONE_EPOCH,
    )
    classes = Checkpoint.read("run/ensemble/seed0/final.pth").classes
    assert classes == ["café <b>$x$", "class0", "class1", "class2", "class3"]
    assert "<b>" not in (tmp_path / "run/report.html").read_text()


def test_a_corrupt_image_is_named(cli, tmp_path, write_classes):
    root = write_classes(tmp_path / "data")
    (root / "class1/2.png").write_bytes(b"not an image")
    assert "class1/2.png" in cli.error("train", "classification/demo", "--data", root, *ONE_EPOCH)


def test_a_truncated_test_image_is_found_before_training(cli, tmp_path, write_classes):
    write_classes(tmp_path / "data/train")
    path = write_classes(tmp_path / "data/test") / "class1/cut.jpg"
    Image.effect_noise((200, 200), 50).save(path)
    path.write_bytes(path.read_bytes()[:-300])
    assert "cut.jpg" in cli.error("train", "classification/demo", "--data", "data", *ONE_EPOCH)
    assert not list(tmp_path.rglob("*.pth"))


def test_a_test_folder_that_lacks_a_class_keeps_the_numbering(cli, model, tmp_path):
    shutil.copytree(model.parent / "data/train", "data/train")
    shutil.copytree(model.parent / "data/test/6", "data/test/6")
    assert cli.json("test", "classification/demo", model, "--data", "data")["accuracy"] > 0.5


def test_a_network_that_stock_timm_lacks_is_exported_as_a_program(cli, tmp_path, write_classes):
    cli(
        "train",
        "classification/quick_cifar",
        "--data",
        write_classes(tmp_path / "data"),
        *ONE_EPOCH,
    )
    cli("export", "work_dirs/classification/quick_cifar/final.pth", "export")
    program = torch.export.load("export/model.pt2").module()
    assert program(torch.zeros(5, 3, 32, 32)).shape == (5, 4)
