import json
import re
import weakref
from pathlib import Path

import pytest
import torch
from PIL import Image

import ensemble_plugins
from ensemble_plugins.app.engine.compare.runs import Runs
from ensemble_plugins.app.engine.compare.statistics import paired_gain, share_kept, verdict
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.runner.hooks.saving import ResumableHook
from ensemble_plugins.app.engine.workdir import files, fingerprint
from ensemble_plugins.app.engine.workdir import files as workdir
from ensemble_plugins.app.jobs.classification.dataset import ClassFolders
from ensemble_plugins.io.images import read_image


def test_a_lower_cost_is_a_gain():
    gain = paired_gain([0.5, 0.51], [0.7, 0.711], "nll")
    assert gain["mean"] == pytest.approx(0.2005)
    assert "is better than its baseline: -0.200 in nll (95% interval -0.207" in verdict(gain, "nll")
    assert share_kept(0.6, 0.7, 0.5, "nll") == pytest.approx(0.5)
    assert share_kept(0.6, 0.7, 0.5, "accuracy") is None


def test_the_verdict_is_against_the_best_rival_beside_a_true_ensemble(cli, plain, monkeypatch):
    with Path("plain.py").open("a") as file:
        file.write("baseline = dict(train_cfg=dict(max_epochs=1))\nmetric = 'nll'\nceiling = 2\n")
        file.write("rivals = dict(longer=dict(train_cfg=dict(max_epochs=8)))\n")
    models, alive = [], []

    def count(hook, runner):
        alive.append(sum(model() is not None for model in models))
        models.append(weakref.ref(runner.model))

    monkeypatch.setattr(ResumableHook, "before_train", count)
    status, out, err = cli._run(["compare", *plain, "--seeds", 1, "--work-dir", "run"])
    assert (status, alive) == (0, [0, 0, 0, 0])
    assert "compare: 4 runs to make" in err
    assert "compare: 3 runs left" in err
    counts = re.search(r"train: (\d+) images of 3 classes\ntest: (\d+) images", err).groups()
    assert sum(map(int, counts)) == 45
    comparison = json.loads(Path("run/comparison.json").read_text())
    assert comparison["best_rival"] == "longer"
    assert comparison["gain"]["mean"] > 0 > comparison["rivals"]["longer"]["gain"]["mean"]
    assert "its best rival, longer" in out

    images = ClassFolders("data", "test", size=32)
    pair = [ensemble_plugins.load(f"run/baseline/seed{seed}/final.pth") for seed in range(2)]
    logs = 0
    for model in pair:
        records = model.predict([*map(read_image, images.image_paths())], top_k=3)
        rows = [sorted(record["top"], key=lambda item: item["label"]) for record in records]
        logs = logs + torch.tensor([[item["score"] for item in row] for row in rows]).log() / 2
    nll = torch.nn.functional.cross_entropy(logs, torch.tensor(images.labels)).item()
    assert comparison["ceiling"]["scores"] == [pytest.approx(nll, abs=1e-4)]
    page = Path("run/report.html").read_text()
    assert "ceiling: 2 baselines together" in page
    assert "<td>class2</td>" in page
    for path in Path("run").rglob(files.CEILING):
        path.write_text("mine")
    comparing = Runs(Run(None, None, Path("run"), "cpu"))
    with pytest.raises(FileExistsError, match="would be lost"):
        comparing.together(["baseline/seed0"], None, path.parent.relative_to("run"))


def test_a_run_is_reused_only_with_what_it_really_read(cli, plain, monkeypatch):
    for path in sorted(Path("data").rglob("*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
    images = sorted(Path("data").rglob("*.bmp"))
    Path("list.csv").write_text("path,label\n" + "".join(f"{p},{p.parent.name}\n" for p in images))
    cli("train", *plain, "--work-dir", "start")
    train = "train", "plain.py", "--data", "list.csv", "--work-dir", "run", "--resume"
    train += "--cfg-options", "load_from=start/final.pth"
    assert cli.json(*train) == cli.json(*train)
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "__version__", "9")
        assert "differs in version" in cli.error(*train)
    cli("train", *plain, "--work-dir", "start", "--overwrite", "--seed", 1)
    Image.new("RGB", (32, 32)).save(images[0])  # of the same size in bytes
    assert "images_digest, load_from_digest" in cli.error(*train)


def test_a_finished_run_belongs_to_its_device_and_precision():
    stored = {"images_digest": "", "annotations_digest": "", "device": "cpu", "precision": "a"}
    moved = stored | {"device": "cuda", "precision": "b"}
    assert fingerprint.differences(stored, moved, finished=True) == ["device", "precision"]
    assert fingerprint.differences(stored, moved, finished=False) == []


def test_a_users_files_in_the_work_folder_are_kept(cli, plain):
    before = Path("plain.py").read_bytes()
    Path("settings.json").write_text("{}")
    assert "settings.json is not a run's" in cli.error("train", *plain, "--work-dir", ".")
    Path("settings.json").unlink()
    cli("train", *plain, "--work-dir", ".")
    assert Path("plain.py").read_bytes() == before


@pytest.mark.parametrize("command", ["train", "compare"])
def test_a_folder_takes_one_run_at_a_time(cli, plain, command):
    with workdir.locked(Path("run")):
        assert "another run is using run" in cli.error(command, *plain, "--work-dir", "run")


def test_a_damaged_training_image_stops_the_run_before_it_starts(cli, plain):
    path = ClassFolders("data", "train", size=32).image_paths()[0]
    path.write_bytes(path.read_bytes()[:200])
    assert str(path) in cli.error("train", *plain, "--work-dir", "run")
    assert not Path("run").exists()


def test_the_start_of_a_run_is_neither_lost_nor_overlooked(cli, plain):
    train = "train", *plain, "--work-dir"
    cli(*train, "run")
    again = *train, "run", "--overwrite", "--cfg-options", "load_from=run/final.pth"
    assert "would lose run/final.pth" in cli.error(*again)
    cli("export", "run/final.pth", "export")
    cli(*train, "next", "--cfg-options", "load_from=export")
    cli("export", "next/final.pth", "other")
    Path("other/model.safetensors").replace("export/model.safetensors")
    resumed = *train, "next", "--resume", "--cfg-options", "load_from=export"
    assert "differs in load_from_digest" in cli.error(*resumed)


def test_a_checkpoint_is_tested_as_it_was_trained_under_a_newer_recipe(cli, demo_run):
    run = demo_run("classification")
    options = (
        "--data",
        run / "data",
        "--cfg-options",
        "test_dataloader.dataset.crop_share=pretrained",
    )
    tested = cli.json("test", "classification/treenet_demo", run / "final.pth", *options)
    assert tested["nll"] == pytest.approx(json.loads((run / "metrics.json").read_text())["nll"])
