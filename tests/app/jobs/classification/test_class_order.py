"""Merging checkpoints that do not store the names of their classes."""

import shutil
from argparse import Namespace
from pathlib import Path

import pytest
import torch

import ensemble_plugins
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint

CONFIG, AS_TEXT = "classification/split_head_demo", ["1", "10", "2"]
PLAIN = {"model.ensemble": None, "amp": False, "train_dataloader.batch_size": 8}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, write_classes):
    """Return a folder of the classes 1, 10 and 2, and weights that tell them apart."""
    folder = tmp_path_factory.mktemp("order")
    write_classes(folder / "data", classes=3, images=12)
    for number, name in enumerate(AS_TEXT):
        (folder / f"data/class{number}").rename(folder / "data" / name)
    options = {"data": folder / "data", "work_dir": folder / "run", "device": "cpu"}
    metrics = ensemble_plugins.train(
        CONFIG, cfg_options=PLAIN | {"train_cfg.max_epochs": 12}, **options
    )
    assert metrics["accuracy"] > 0.9
    weights = Checkpoint.read(folder / "run/final.pth").state_dict
    return folder / "data", {key.removeprefix("network."): value for key, value in weights.items()}


def save(weights, name, order=AS_TEXT, **args):
    rows = [AS_TEXT.index(label) for label in order]
    weights = weights | {key: weights[key][rows] for key in ("fc.weight", "fc.bias")}
    flags = Namespace(model="test_resnet", num_classes=3, img_size=32, crop_pct=1.0, **args)
    torch.save(
        {"arch": flags.model, "args": flags, "state_dict": weights} if args else weights, name
    )
    return name


def merge(*names, **options):
    ensemble_plugins.merge(names, work_dir="merged", device="cpu", overwrite=True, **options)
    return Checkpoint.read("merged/final.pth").classes


@pytest.mark.parametrize("order", [AS_TEXT, ["1", "2", "10"]])
def test_the_data_shows_whether_torchvision_or_timm_ordered_the_classes(cli, trained, order):
    data, weights = trained
    assert merge(*[save(weights, "a.pth", order)] * 2, config=CONFIG, data=data) == order
    records = cli.lines("predict", "merged/final.pth", data / "2")
    assert {record["label"] for record in records} == {"2"}


def test_any_other_order_is_refused(cli, trained):
    data, weights = trained
    first = save(weights, "a.pth")
    for order in ["1", "2", "10"], ["10", "2", "1"]:
        with pytest.raises(ValueError, match="classes in another order"):
            merge(first, save(weights, "b.pth", order), config=CONFIG, data=data)


def test_models_of_other_data_are_refused(cli, trained, write_classes):
    data, weights = trained
    ours = save(weights, "ours.pth", data_dir=str(data))
    theirs = save(weights, "theirs.pth", data_dir=str(write_classes(Path("ships"), classes=3)))
    for options in {}, {"data": data}:
        with pytest.raises(ValueError, match="trained on the classes class0, class1, class2"):
            merge(theirs, ours, **options)

    moved = save(weights, "moved.pth", data_dir=str(shutil.copytree(data, "copy")))
    assert merge(ours, moved) == ["0", "1", "2"]
    shutil.rmtree("copy")
    with pytest.raises(ValueError, match="If their classes are the same, pass --data"):
        merge(ours, moved)

    blind = save(weights | {"fc.weight": 0 * weights["fc.weight"]}, "blind.pth", data_dir="gone")
    with pytest.raises(ValueError, match=r"blind\.pth is no better than chance"):
        merge(ours, blind, data=data)
