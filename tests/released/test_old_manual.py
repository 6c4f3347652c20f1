"""The snippets and command lines of the first release's README and docs, unchanged."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from ensemble_plugins.cli.parser import build_parser
from ensemble_plugins.engine.config import load_config
from ensemble_plugins.io.shipped import find_config


@pytest.fixture
def old(released, unpacked):
    """Return each snippet by its page and number."""
    return {path.stem: path.read_text("utf-8") for path in unpacked.glob("snippets/*.py")}


def write_config(folder, base, snippet):
    (folder / "config.py").write_text(f"_base_ = {str(base)!r}\n{snippet}")
    return folder / "config.py"


def test_timms_loop(old):
    names = {}
    exec(old["timm0"], names)
    assert names["model"].conv1.weight.grad.any()


def test_the_retrieval_loops(old):
    names = {}
    exec(old["retrieval0"], names)
    assert names["trunk"].conv1.weight.grad.any()
    exec(old["retrieval1"], names)
    assert next(names["trunk"].backbone.parameters()).grad.any()


@pytest.mark.parametrize("written", ["then", "now"])
def test_the_search_with_faiss_alone(cli, old, unpacked, tmp_path, monkeypatch, capsys, written):
    monkeypatch.chdir(tmp_path)
    if written == "then":
        shutil.copytree(unpacked / "exports/embedder", "exported")
        shutil.copytree(unpacked / "indexes/flat", "index")
    else:
        cli("export", unpacked / "runs/embedder/final.pth", "exported")
        cli("index", unpacked / "runs/embedder/final.pth", unpacked / "photos", "index")
    Image.open(unpacked / "queries/tall.png").save("query.jpg")
    (record,) = cli.lines("search", unpacked / "indexes/flat", "query.jpg")
    exec(old["retrieval2"], {})
    found = json.loads(capsys.readouterr().out)
    expected = {hit["path"]: hit["score"] for hit in record["neighbours"]}
    found = {str(unpacked / "photos" / name): score for name, score in found.items()}
    assert found == pytest.approx(expected, abs=1e-3)


def test_the_grid_head_in_mmdets_config(old, tmp_path):
    (tmp_path / "config.py").write_text(old["mmdet0"])
    config = load_config(str(tmp_path / "config.py"))
    from mmdet.registry import MODELS
    from mmdet.utils import register_all_modules

    register_all_modules()
    assert MODELS.build(config.model.bbox_head).grid.weight_of_blocks == 0.25


def test_the_timm_backbone_in_a_shipped_config(cli, old, tmp_path):
    config = write_config(tmp_path, find_config("detection/demo"), old["mmdet1"])
    options = "model.backbone.pretrained=False", "train_cfg.max_epochs=1", "test_cfg.shares=[]"
    run = "--data", "faces", "--work-dir", tmp_path / "run", "--cfg-options", *options
    assert cli.json("train", config, *run)["parameters"] > 3e6  # the demo's own has 0.1 million


def test_the_tuning_ranges(cli, old, unpacked, tmp_path):
    config = write_config(tmp_path, unpacked / "classifier.py", old["cli1"])
    options = "--seeds", 1, "--tune", 2, "--cfg-options", "train_cfg.max_epochs=1"
    cli("compare", config, "--data", "photos", "--work-dir", tmp_path / "run", *options)
    tuning = json.loads((tmp_path / "run/comparison.json").read_text())["tuning"]
    tried = tuning["ensemble"]["trials"][1]["settings"]
    assert 0.03 <= tried["model.ensemble.diversity_weight"] <= 3
    assert 0.02 / 4 <= tried["optim_wrapper.optimizer.lr"] <= 0.02 * 4


def test_the_tensorboard_back_end(cli, old, unpacked, tmp_path):
    pytest.importorskip("tensorboard")
    config = write_config(tmp_path, unpacked / "classifier.py", old["cli0"])
    cli("train", config, "--data", "photos", "--work-dir", tmp_path / "run")
    (events,) = tmp_path.rglob("events.out.tfevents.*")
    assert b"diversity" in events.read_bytes()


def test_every_command_line_parses_and_its_config_takes_its_options(released):
    lines = [build_parser().parse_args(line) for line in released["command_lines"]]
    assert len(lines) == 27
    for args in lines:
        if getattr(args, "config", "CONFIG") != "CONFIG":
            assert load_config(args.config, args.cfg_options).job == Path(args.config).parent.name


@pytest.mark.parametrize(
    "keys",
    [
        "members=2 shares=[1,2] overlap=0.5 diversity=adversarial supervised_layers=layer3",
        "window_layer=layer3 bagging=True",
        "branch_after=layer3 objective=distillation",
    ],
)
def test_the_default_classifier_takes_the_keys_of_its_ensemble(cli, tmp_path, write_classes, keys):
    options = [f"model.ensemble.{key}" for key in keys.split()]
    options += ["model.name=test_resnet", "model.pretrained=False", "train_cfg.max_epochs=1"]
    options += ["train_dataloader.dataset.augment=flip", "train_dataloader.batch_size=8"]
    for loader in ("train_dataloader", "test_dataloader"):
        options += [f"{loader}.dataset.size=64", f"{loader}.num_workers=0"]
    data = write_classes(tmp_path / "data", classes=3, images=15)
    run = "--data", data, "--work-dir", "run", "--cfg-options", *options
    assert cli.json("train", "classification/ensemble_resnet18", *run)["merge"]["members"] >= 3
    cli("export", "run/final.pth", "exported")
    assert (data / cli.json("predict", "exported", min(data.glob("*/*")))["label"]).is_dir()
