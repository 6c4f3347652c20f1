import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from timm.models._hub import save_config_for_hf

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.runner.networks import create_network
from ensemble_plugins.app.jobs.classification.checkpoints import load_trained
from ensemble_plugins.classification import member_outputs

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
        "classification/split_head_demo",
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
    assert "class1/2.png" in cli.error(
        "train", "classification/split_head_demo", "--data", root, *ONE_EPOCH
    )


def test_a_truncated_test_image_is_found_before_training(cli, tmp_path, write_classes):
    write_classes(tmp_path / "data/train")
    path = write_classes(tmp_path / "data/test") / "class1/cut.jpg"
    Image.effect_noise((200, 200), 50).save(path)
    path.write_bytes(path.read_bytes()[:-300])
    assert "cut.jpg" in cli.error(
        "train", "classification/split_head_demo", "--data", "data", *ONE_EPOCH
    )
    assert not list(tmp_path.rglob("*.pth"))


def test_a_test_folder_that_lacks_a_class_keeps_the_numbering(cli, model, tmp_path):
    shutil.copytree(model.parent / "data/train", "data/train")
    shutil.copytree(model.parent / "data/test/6", "data/test/6")
    assert (
        cli.json("test", "classification/split_head_demo", model, "--data", "data")["accuracy"]
        > 0.5
    )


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


ANSWER_WITHOUT_US = """
import json, timm, torch
from PIL import Image, ImageOps
model = timm.create_model("local-dir:export", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
for path in sys.argv[1:]:
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    scores = model(transform(image)[None])[0].softmax(0).tolist()
    print(json.dumps(dict(zip(model.pretrained_cfg["label_names"], scores))))
"""
UNUSUAL = {
    "model.model_kwargs.pretrained_cfg_overlay": {"mean": (0.1, 0.8, 0.3), "std": (0.9, 0.1, 0.4)},
    "train_dataloader.dataset.size": 40,
    "test_dataloader.dataset.size": 40,
    "test_dataloader.dataset.crop_share": 0.7,
}


def scores_by_class(records):
    return [{item["label"]: item["score"] for item in record["top"]} for record in records]


def test_the_test_predict_and_the_export_answer_alike_on_image_files(cli, python, tiny, tmp_path):
    shutil.copytree("data", "photos/train")
    exif, random = Image.Exif(), np.random.default_rng(0)
    exif[0x0112] = 6
    paths = [tmp_path / f"photos/test/class{number}/turned.jpg" for number in range(4)]
    for path in paths:
        path.parent.mkdir(parents=True)
        blocks = Image.fromarray(random.integers(0, 255, (3, 4, 3), np.uint8))
        blocks.resize((90, 50)).save(path, exif=exif)
    metrics = tiny(data="photos", options={**UNUSUAL, "train_cfg.max_epochs": 3})
    before = os.umask(0o027)
    try:
        assert "image" in cli.json("export", "run/final.pth", "export")["largest_difference"]
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in Path("export").iterdir()} == {0o640}

    printed = python(ANSWER_WITHOUT_US, *paths, without=["ensemble_plugins"]).stdout
    alone = [json.loads(line) for line in printed.splitlines()]
    for source in ("run/final.pth", "export"):
        records = cli.lines("predict", source, *paths, "--top-k", 4)
        assert scores_by_class(records) == [pytest.approx(each, abs=1e-4) for each in alone]
    nll = -np.mean([np.log(s[path.parent.name]) for s, path in zip(alone, paths, strict=True)])
    assert metrics["nll"] == pytest.approx(nll, abs=1e-4)
    sizes = [f"{key}={value}" for key, value in UNUSUAL.items() if key.startswith("test")]
    again = (
        "test",
        "classification/split_head_demo",
        "run/final.pth",
        "--data",
        "photos",
        "--cfg-options",
    )
    assert cli.json(*again, *sizes)["nll"] == pytest.approx(nll, abs=1e-4)


def test_an_export_that_lost_its_preprocessing_is_refused(cli, model, monkeypatch):
    def forgetful(*arguments, data_config, **options):
        save_config_for_hf(*arguments, data_config={**data_config, "mean": (0, 0, 0)}, **options)

    monkeypatch.setattr(
        "ensemble_plugins.app.jobs.classification.job.save_config_for_hf", forgetful
    )
    assert "the image export differs" in cli.error("export", model, "export")
    assert not Path("export").exists()


@pytest.mark.parametrize("name", ["test_vit", "ensemble_test_vit"])
def test_a_vit_trains_at_any_size_by_its_name_alone(cli, tiny, name):
    rates = {"custom_keys": {"network.fc": {"lr_mult": 2}}}
    tiny(options={"model.name": name, "optim_wrapper.paramwise_cfg": rates})
    stored = Checkpoint.read("run/final.pth").config["optim_wrapper"]["paramwise_cfg"]
    assert stored["custom_keys"] == {"network.head.": {"lr_mult": 2}}
    cli("export", "run/final.pth", "export")
    assert cli.lines("predict", "export", "data/class0/0.png")[0]["label"].startswith("class")


@pytest.mark.parametrize(
    "asked", [{"all_data": True}, {"options": {"train_dataloader.dataset.test_share": 0}}]
)
def test_the_final_model_trains_on_every_image_and_has_no_score(tiny, asked):
    assert "accuracy" not in tiny(**asked)
    assert Checkpoint.read("run/final.pth").meta["iter"] == 48 // 8


def test_a_share_that_is_set_on_one_loader_holds_for_both(tiny):
    tiny(options={"train_dataloader.dataset.test_share": 0.1})
    config = Checkpoint.read("run/final.pth").config
    assert config["test_dataloader"]["dataset"]["test_share"] == 0.1


def test_leaf_classes_reach_the_training_and_a_later_test(cli, tiny, tmp_path, write_classes):
    for group in ("fruit", "milk"):
        write_classes(tmp_path / "shop" / group, classes=2)
    metrics = tiny(data="shop", classes="leaf")
    classes = Checkpoint.read("run/final.pth").classes
    assert classes == ["fruit/class0", "fruit/class1", "milk/class0", "milk/class1"]
    again = cli.json("test", "classification/split_head_demo", "run/final.pth", "--data", "shop")
    assert again["nll"] == pytest.approx(metrics["nll"], abs=1e-3)


def test_an_image_size_that_a_network_cannot_take_is_no_traceback(tiny):
    sizes = {f"{stage}_dataloader.dataset.size": 8 for stage in ("train", "test")}
    with pytest.raises(ValueError, match="cannot take its first batch"):
        tiny(options={"model.name": "test_convnext", **sizes})


def test_a_former_name_of_a_fixed_size_network_is_built_for_the_size_too():
    with torch.device("meta"):
        network = create_network("vit_tiny_patch16_224_in21k", False, image_size=64)
    assert network.patch_embed.img_size == (64, 64)
