"""Teachers under ``train`` and ``compare``. A picture's class is the place of a faint mark."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import ensemble_plugins
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.teaching import fitting
from ensemble_plugins.teachers.teacher import Teacher
from tests.teachers.test_fit import Row

OPTIONS = {"train_cfg.max_epochs": 1, "amp": False, "train_dataloader.batch_size": 8}


def write_marked(root, classes, images, seed=0):
    random = np.random.default_rng(seed)
    for label, number in np.ndindex(classes, images):
        pixels = random.integers(0, 256, (32, 32, 3), np.uint8)
        pixels[0] = 0
        pixels[0, label] = 255
        (root / f"class{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / f"class{label}/{number}.png")
    return root


@pytest.fixture
def marked(cli, tmp_path, monkeypatch):
    """Write the data, and let ``wise`` and ``blind`` name teachers."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_: tmp_path / "cache")
    rows, load = {"wise": 0, "blind": 9}, fitting.load_teacher

    def named(name, *rest):
        return Teacher(Row(rows[name]), {}, (32, 32), name) if name in rows else load(name, *rest)

    monkeypatch.setattr(fitting, "load_teacher", named)
    for seed, (part, images) in enumerate({"train": 6, "val": 6, "test": 3}.items()):
        write_marked(tmp_path / "data" / part, 4, images, seed)

    def train(folder="run", config="classification/split_head_demo", options=(), **arguments):
        options = {**OPTIONS, **dict(options)}
        return ensemble_plugins.train(
            config, data="data", work_dir=folder, device="cpu", cfg_options=options, **arguments
        )

    return train


def test_teachers_are_weighed_cached_and_left_out_of_the_export(marked):
    options = {"calibrate": True, "model.mixup": 0.5}
    first = marked(teachers=["wise", "blind"], options=options)
    wise, blind = first["teachers"]["members"]
    assert (wise["accuracy"], first["teachers"]["committee_accuracy"]) == (1, 1)
    assert blind["weight"] < 0.05
    assert first["train_seconds"] > Checkpoint.read("run/final.pth").meta["train_seconds"]
    Row.seen = 0
    assert marked("again", teachers=["wise", "blind"], options=options)["nll"] == first["nll"]
    assert Row.seen == 0
    ensemble_plugins.export("run/final.pth", "export")
    stock = timm.create_model("local-dir:export", pretrained=True)
    assert first["parameters"] == sum(p.numel() for p in stock.parameters())


def test_a_teacher_that_is_no_better_than_the_student_changes_nothing(marked, write_classes):
    shutil.rmtree("data")
    write_classes(Path("data"), images=12)
    shutil.copytree("data", "more")
    torch.manual_seed(0)
    alone = marked("alone")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Row, "forward", lambda _, images: torch.randn(len(images), 8))
        taught = marked(teachers=["blind"])
    assert taught["teachers"]["members"][0]["weight"] == 0
    assert taught["nll"] == alone["nll"]


@pytest.mark.parametrize("live", [False, True])
def test_unlabelled_images_train_but_copies_of_held_out_ones_never_do(marked, live):
    write_marked(Path("more"), 4, 2, seed=9)
    for part in ("val", "test"):
        shutil.copytree(f"data/{part}", f"more/{part}")
    options = {"calibrate": True, "teaching.live": live}
    metrics = marked(teachers=["wise"], unlabelled="more", options=options)
    assert metrics["teachers"]["unlabelled_images"] == 8
    assert Checkpoint.read("run/final.pth").meta["iter"] == (24 + 8) // 8
    write_marked(Path("more"), 4, 3, seed=9)
    with pytest.raises(FileExistsError, match="differs in"):
        marked(teachers=["wise"], unlabelled="more", options=options, resume=True)


@pytest.mark.parametrize("listed_in", ["train", "its group's split"])
def test_a_tables_own_folder_teaches_no_unlabelled_row_of_a_held_out_group(marked, listed_in):
    rows = ["path,label,group,split"]
    for path in sorted(Path("data").glob("t*/*/*.png")):
        (part, label), is_labelled = path.parts[1:3], path.stem != "0"
        split = "train" if listed_in == "train" and not is_labelled else part
        rows.append(f"{path},{label * is_labelled},{part}{label},{split}")
    Path("table.csv").write_text("\n".join(rows))
    shutil.rmtree("data/val")
    options = {"data": "table.csv", "unlabelled": "data", "teachers": ["wise"], "work_dir": "run"}
    metrics = ensemble_plugins.train(
        "classification/split_head_demo", device="cpu", cfg_options=OPTIONS, **options
    )
    assert metrics["teachers"]["unlabelled_images"] == 4  # one in each training group


def test_unlabelled_images_need_a_teacher(marked):
    with pytest.raises(ValueError, match="add --teacher"):
        marked(unlabelled="data")


def test_a_users_own_model_teaches_another_architecture(marked, write_classes):
    shutil.rmtree("data")
    write_classes(Path("data"), images=12)
    marked("big", model="test_convnext")
    ensemble_plugins.export("big/final.pth", "export")
    metrics = marked(teachers=["big/final.pth", "export"], options={"calibrate": True})
    checkpoint, export = metrics["teachers"]["members"]
    assert checkpoint["accuracy"] == export["accuracy"]
    assert Checkpoint.read("run/final.pth").config["model"]["name"] == "test_resnet"


@pytest.mark.parametrize("form", ["checkpoint", "export", "unsigned export"])
def test_a_teacher_is_not_weighed_on_the_images_that_it_trained_on(marked, form):
    shutil.rmtree("data/val")
    marked("big", options={"train_cfg.max_epochs": 8})
    ensemble_plugins.export("big/final.pth", "export", signatures=form == "export")
    teacher = "big/final.pth" if form == "checkpoint" else "export"
    metrics = marked(teachers=[teacher, "wise"], options={"calibrate": True})
    own, wise = metrics["teachers"]["members"]
    assert (own["accuracy"], own["weight"], wise["weight"]) == (None, 0, 1)


def test_an_embedder_that_trained_on_these_classes_is_weighed_on_others(marked):
    shutil.rmtree("data")
    write_marked(Path("data"), 24, 4)
    options = {"train_dataloader.batch_size": 10, "train_dataloader.sampler.images": 30}
    options |= {"calibrate": True}
    marked("big", "retrieval/bier_demo", options)
    options |= {"load_from": "big/final.pth"}
    record = marked("run", "retrieval/bier_demo", options, teachers=["big/final.pth", "wise"])[
        "teachers"
    ]
    own, wise = record["members"]
    assert own["accuracy"] == record["frozen_student_accuracy"] < wise["accuracy"] == 1
    assert (own["weight"], wise["weight"]) == (0, 1)


@pytest.mark.parametrize("config", ["classification/split_head_demo", "retrieval/bier_demo"])
def test_the_student_and_its_rate_are_those_of_load_from(marked, write_classes, config):
    shutil.rmtree("data")
    write_classes(Path("data"), classes=8, images=12)
    options = {"optim_wrapper.optimizer.lr": "auto", "auto_lr.most": 1e3}
    stock = marked("first", config, options, teachers=["blind"])
    content = Checkpoint.read("first/final.pth").content
    stem = next(value for value in content["state_dict"].values() if value.ndim == 4)
    stem *= 1e-3
    torch.save(content, "small.pth")
    torch.save(content["state_dict"], "bare.pth")  # which timm loads, as pretrained weights
    ours, bare = (
        marked(name, config, options | {"load_from": f"{name}.pth"})["learning_rate"]["rate"]
        for name in ("small", "bare")
    )
    assert ours == bare < stock["learning_rate"]["rate"]
    stem *= 0  # a student that sees nothing
    content["meta"]["trained_on"] = None
    torch.save(content, "dead.pth")
    dead = marked("third", config, {"load_from": "dead.pth"}, teachers=["blind"])["teachers"]
    assert dead["frozen_student_accuracy"] < 0.4 < stock["teachers"]["frozen_student_accuracy"]
    assert dead["members"][0]["weight"] == 1


def test_an_embedding_learns_its_catalogue_and_is_tested_again(cli, marked):
    write_marked(Path("more"), 4, 3, seed=9)
    options = {"train_dataloader.batch_size": 10, "train_dataloader.sampler.images": 30}
    with pytest.warns(UserWarning, match="also train"):
        metrics = marked(
            "run", "retrieval/bier_demo", options, teachers=["wise"], unlabelled="more"
        )
    assert "teachers: " in min(Path("run").glob("*/*.log")).read_text("utf-8")
    tested = cli.json("test", "retrieval/bier_demo", "run/final.pth", "--data", "data")
    assert tested["map@r"] == pytest.approx(metrics["map@r"])


def test_a_comparison_scores_each_teacher_and_never_teaches_the_baseline(cli, marked):
    options = [f"{key}={value}" for key, value in OPTIONS.items()]
    flags = "--data", "data", "--seeds", 1, "--work-dir", "run", "--teacher", "wise"
    printed = cli("compare", "classification/split_head_demo", *flags, "--cfg-options", *options)
    comparison = json.loads(Path("run/comparison.json").read_text())
    assert comparison["teachers"][0]["score"] == comparison["ceiling"]["mean"] == 1
    assert "teacher: wise" in printed
    assert "teachers" not in json.loads(Path("run/baseline/seed0/metrics.json").read_text())


def test_the_rate_and_the_schedule_follow_the_model_and_the_data(marked):
    options = {"optim_wrapper.optimizer.lr": "auto", "train_cfg.max_epochs": "auto"}
    options |= {"auto_epochs.passes": 1, "auto_epochs.min_steps": 6}
    first = marked(options=options)
    assert Checkpoint.read("run/final.pth").meta["iter"] == 6
    options |= {"auto_epochs.passes": 100, "auto_epochs.max_steps": 9, "model.ensemble": None}
    second = marked("second", options=options, seed=1)
    assert Checkpoint.read("second/final.pth").meta["iter"] == 9
    assert first["learning_rate"]["rate"] == second["learning_rate"]["rate"]


def test_spare_teachers_come_only_with_unlabelled_images(marked):
    write_marked(Path("more"), 4, 2, seed=9)
    options = {"teaching.for_unlabelled": ["wise"]}
    assert "teachers" not in marked("alone", options=options)
    assert marked(options=options, unlabelled="more")["teachers"]["unlabelled_images"] == 8


def test_a_teacher_that_may_have_seen_the_test_images_gets_no_score(cli, marked):
    marked("big")
    ensemble_plugins.export("big/final.pth", "export", signatures=False)
    settings = {"teachers": ["export"], "seeds": 1, "cfg_options": OPTIONS}
    scores = [
        ensemble_plugins.compare(
            "classification/split_head_demo", data=data, work_dir=folder, **settings
        )["teachers"][0]["score"]
        for data, folder in (("data", "given"), ("data/train", "cut"))
    ]
    assert [score is None for score in scores] == [False, True]
    ensemble_plugins.export("big/final.pth", "signed")
    command = "compare", "classification/split_head_demo", "--data", "data/train"
    assert "trained on" in cli.error(*command, "--teacher", "signed")


def test_a_trial_on_validation_is_not_taught_the_test_images_either(marked):
    write_marked(Path("more"), 4, 2, seed=9)
    shutil.copytree("data", "more/all")
    settings = {"teachers": ["wise"], "unlabelled": "more", "cfg_options": OPTIONS, "seeds": 1}
    config = "classification/split_head_demo"
    ensemble_plugins.compare(config, data="data", work_dir="run", split="val", **settings)
    metrics = json.loads(Path("run/ensemble/seed0/metrics.json").read_text())
    assert metrics["teachers"]["unlabelled_images"] == 8


def test_unlabelled_images_that_go_unused_do_not_shorten_the_training(marked):
    options = {"train_cfg.max_epochs": "auto", "auto_epochs.passes": 1, "auto_epochs.min_steps": 9}
    for copy in "abc":
        shutil.copytree("data", f"copies/{copy}")
    marked(teachers=["wise"], unlabelled="copies", options=options)
    assert Checkpoint.read("run/final.pth").meta["iter"] == 9


SMALL = {f"{part}_dataloader.dataset.size": 32 for part in ("train", "test")}
SMALL |= {"model.pretrained": False, "train_cfg.max_epochs": "auto", "auto_epochs.passes": 1}
SMALL |= {"auto_epochs.min_steps": 2}


def test_the_default_embedder_learns_a_catalogue_and_then_all_its_data(marked):
    shutil.rmtree("data")
    write_marked(Path("data"), 12, 4)
    write_marked(Path("more"), 4, 2, seed=9)
    options = SMALL | {"choose": None, "train_dataloader.sampler.images": 16}
    settings = {"model": "test_resnet", "teachers": ["wise"], "unlabelled": "more"}
    metrics = marked("run", "retrieval/bier_resnet18", options, all_data=True, **settings)
    assert metrics["teachers"]["members"][0]["weight"] == 1
    assert len(Checkpoint.read("run/final.pth").meta["trained_on"]) == 48 + 8


def test_the_default_classifier_on_another_model_tests_merges_and_distils(cli, marked):
    config = "classification/ensemble_resnet18"
    trained = marked("a", config, SMALL, model="test_resnet", teachers=["wise"])
    options = "--data", "data", "--cfg-options", *(f"{k}={v}" for k, v in SMALL.items())
    assert cli.json("test", config, "a/final.pth", *options)["nll"] == pytest.approx(trained["nll"])
    marked("b", config, SMALL, model="test_convnext", teachers=[])
    flags = "--work-dir", "merged", "--config", config
    merged = cli.json("merge", "a/final.pth", "b/final.pth", *flags, *options)
    assert "distilled" in merged["merge"]["validation"]


def test_the_classes_are_the_datas_when_load_from_had_more(marked):
    marked("big", "classification/split_head_demo", {})
    for folder in Path("data").glob(
        f"**/{max(p.parent for p in Path('data').rglob('*.png')).name}"
    ):
        shutil.rmtree(folder)
    content = Checkpoint.read("big/final.pth").content
    next(value for value in content["state_dict"].values() if value.ndim == 4).zero_()
    content["meta"]["trained_on"] = None
    torch.save(content, "dead.pth")
    write_marked(Path("more"), 3, 3, seed=9)
    options, flags = {"load_from": "dead.pth"}, {"teachers": ["wise"], "unlabelled": "more"}
    record = marked("run", "classification/split_head_demo", options, **flags)["teachers"]
    assert (record["members"][0]["weight"], record["unlabelled_images"]) == (1, 9)
