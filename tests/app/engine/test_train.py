import json
from pathlib import Path

import pytest
import torch
from mmengine import Config
from scipy import stats

from ensemble_plugins.app.api.preparation import attach_data
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint, parse_config
from ensemble_plugins.app.engine.compare.statistics import paired_gain, verdict
from ensemble_plugins.app.engine.config.editing import data_roots
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.engine.runner.hooks.saving import ResumableHook

pytestmark = pytest.mark.usefixtures("small_demos")
JOBS = ["classification", "retrieval", "detection"]
DEMOS = {
    job: f"{job}/{name}_demo"
    for job, name in zip(JOBS, ("split_head", "bier", "grid"), strict=True)
}
ON_CPU = "--device", "cpu"  # where runs repeat exactly, and two ranks need no two GPUs
TRAIN = (
    "train",
    "classification/split_head_demo",
    "--work-dir",
    "run",
    "--cfg-options",
    "train_cfg.max_epochs=1",
)


@pytest.mark.parametrize("job", JOBS)
def test_a_checkpoint_has_a_version_and_opens_with_weights_only(demo_run, job):
    assert torch.load(demo_run(job) / "final.pth", weights_only=True)["meta"]["format_version"] == 1


def test_a_newer_checkpoint_is_refused(cli):
    torch.save({"meta": {"format_version": 2}}, "new.pth")
    assert "upgrade ensemble-plugins" in cli.error("export", "new.pth", "export")


def test_the_config_in_a_checkpoint_is_read_and_never_run(cli, demo_run):
    assert parse_config("a = dict(b=[dict(c=-1)], d=(None,))") == {
        "a": {"b": [{"c": -1}], "d": (None,)}
    }
    content = torch.load(demo_run("detection") / "final.pth", weights_only=True)
    content["meta"]["cfg"] += "\nx = open('ran', 'w')"
    torch.save(content, "a.pth")
    assert "holds code" in cli.error("export", "a.pth", "export")
    assert not Path("ran").exists()


def test_results_are_never_overwritten_unasked(cli):
    cli(*TRAIN)
    before = Path("run/final.pth").read_bytes()
    assert "--overwrite" in cli.error(*TRAIN)
    assert "differs in randomness" in cli.error(*TRAIN, "--seed", 1, "--resume")
    assert "--overwrite" in cli.error("test", TRAIN[1], "run/final.pth", "--work-dir", "run")
    assert "nonsense" in cli.error(*TRAIN, "model.name=nonsense", "--overwrite")
    assert Path("run/final.pth").read_bytes() == before
    cli(*TRAIN, "--seed", 1, "--overwrite")
    assert Path("run/final.pth").read_bytes() != before


@pytest.mark.parametrize(
    ("job", "option"),
    [
        ("classification", "model.ensemble.diversity=adversarial"),
        ("retrieval", "model.loss.diversity=adversarial"),
        ("detection", "model.bbox_head.grid.deep_supervision=True"),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(cli, monkeypatch, job, option):
    def stop(hook, runner, **_):
        if runner.epoch == 1:
            raise KeyboardInterrupt

    options = "train_cfg.max_epochs=2", "checkpoint_seconds=0", option
    if job == "detection":
        options += "train_dataloader.dataset.indices=48", "test_dataloader.dataset.indices=8"
    arguments = "train", DEMOS[job], *ON_CPU, "--cfg-options", *options
    cli(*arguments, "--work-dir", "whole")
    with monkeypatch.context() as patch:
        patch.setattr(ResumableHook, "before_train_iter", stop)
        assert "interrupted" in cli.error(*arguments, "--work-dir", "cut")
    assert torch.load("cut/last.pth", weights_only=True)["meta"]["epoch"] == 1
    cli(*arguments, "--work-dir", "cut", "--resume")
    whole, cut = (Checkpoint.read(f"{run}/final.pth").state_dict for run in ("whole", "cut"))
    torch.testing.assert_close(cut, whole, atol=0, rtol=0)


KILLED_WHILE_SAVING = """
import os, sys
from pathlib import Path
from ensemble_plugins.cli import main
from ensemble_plugins.app.engine.runner.runner import QuietRunner

def save_half(runner, folder, name, save=QuietRunner.save_checkpoint, **options):
    save(runner, folder, name, **options)
    if runner.epoch == 1:
        os.truncate(Path(folder, name), 1000)
        os._exit(9)  # no handler runs, as under SIGKILL

QuietRunner.save_checkpoint = save_half
main(sys.argv[1:])
"""


def test_a_run_killed_while_saving_resumes_from_its_last_whole_checkpoint(cli, python, small_demos):
    options = "--data", small_demos("classification")
    options += "--cfg-options", "train_cfg.max_epochs=3", "checkpoint_seconds=0"
    arguments = "train", "classification/split_head_demo", *ON_CPU, *options, "--work-dir"
    python("-c", KILLED_WHILE_SAVING, *arguments, "cut", status=9)
    assert Checkpoint.read("cut/last.pth").meta["epoch"] == 1
    cli(*arguments, "cut", "--resume")
    cli(*arguments, "whole")
    whole, cut = (Checkpoint.read(f"{run}/final.pth").state_dict for run in ("whole", "cut"))
    torch.testing.assert_close(cut, whole, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("job", "option", "metric"),
    [
        ("classification", "model.ensemble.diversity=adversarial", "nll"),
        ("retrieval", "model.loss.diversity=adversarial", "map@r"),
    ],
)
def test_two_ranks_train_and_count_every_test_image_once(
    cli, torchrun, small_demos, job, option, metric
):
    options = *ON_CPU, "--data", small_demos(job), "--cfg-options", "train_cfg.max_epochs=1", option
    Path(".dist_test").touch()  # where mmengine would gather the results, unshared between machines
    done = torchrun("-m", "ensemble_plugins", "train", DEMOS[job], "--work-dir", "run", *options)
    alone = cli.json("test", DEMOS[job], "run/final.pth", *options)
    assert json.loads(done.stdout)[metric] == pytest.approx(alone[metric], abs=1e-5)


def test_compare_writes_its_files_and_reuses_finished_runs(cli):
    arguments = "compare", *TRAIN[1:], "--split", "val"
    cli(*arguments, "--seeds", 1)
    written = Path("run/baseline/seed0/final.pth").stat().st_mtime_ns
    printed = cli(*arguments, "--seeds", 2)
    assert Path("run/baseline/seed0/final.pth").stat().st_mtime_ns == written
    comparison = json.loads(Path("run/comparison.json").read_text())
    ours, stock = comparison["ensemble"], comparison["baseline"]
    assert len(ours["scores"]) == len(stock["train_seconds"]) == 2
    assert (ours["flops"], ours["parameters"]) == (stock["flops"], stock["parameters"])
    assert comparison["verdict"] in printed
    assert comparison["verdict"] in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("job", "terms"),
    [
        ("classification", {"members", "diversity"}),
        ("retrieval", {"members", "diversity"}),
        ("detection", {"loss_cls", "loss_grid"}),
    ],
)
def test_the_ensembles_terms_reach_the_visualisation_back_ends(demo_run, job, terms):
    (log,) = demo_run(job).glob("*/vis_data/scalars.json")
    first = json.loads(log.read_text().splitlines()[0])
    assert all(first[term] > 0 for term in terms)


def test_the_report_shows_the_pictures_that_a_run_drew(cli):
    arguments = "compare", *TRAIN[1:], "--seeds", 1
    cli(*arguments)
    Path("run/ensemble/seed0/pictures").mkdir()
    Path("run/ensemble/seed0/pictures/heat_maps.png").write_bytes(b"drawn")
    cli(*arguments)
    page = Path("run/report.html").read_text()
    assert 'alt="Heat maps, ensemble" src="data:image/png;base64,ZHJhd24="' in page
    assert 'alt="Member agreement"' in page


def test_a_run_is_not_reused_once_a_label_is_corrected(cli, tmp_path, write_classes):
    images = sorted(write_classes(tmp_path / "data").rglob("*.png"))
    labels = tmp_path / "data/labels.csv"
    labels.write_text("path,label\n" + "".join(f"{path},{path.parent.name}\n" for path in images))
    cli(*TRAIN, "--data", labels)
    cli(*TRAIN, "--data", labels, "--resume")
    labels.write_text(labels.read_text().replace(",class0", ",class1", 1))
    assert "annotations_digest" in cli.error(*TRAIN, "--data", labels, "--resume")


@pytest.mark.parametrize("test_root", ["mine", "other"])
def test_data_sets_keep_their_own_roots_over_an_inherited_one(cli, test_root):
    for name in ("inherited", "mine", "other"):
        Path(name).mkdir()
    Path("config.py").write_text(
        'job = "detection"\ndata_root = "inherited"\n'
        'train_dataloader = dict(dataset=dict(data_root="mine"))\n'
        f'test_dataloader = dict(dataset=dict(data_root="{test_root}"))\n'
    )
    for options, expected in ([], {"mine", test_root}), (["data_root=other"], {"other"}):
        config = load_config("config.py", options)
        attach_data(None, config, None, Path("run"))
        assert {Path(root).name for root in data_roots(config)} == expected


def test_what_a_host_prints_stays_out_of_the_result(cli, monkeypatch):
    monkeypatch.setattr("mmengine.hooks.Hook.before_test", lambda *_: print("index created!"))
    assert "accuracy" in cli.json(*TRAIN)


def test_the_interval_is_scipys_and_decides_the_verdict():
    ours, theirs = [0.8, 0.7, 0.75], [0.7, 0.72, 0.7]
    gain = paired_gain(ours, theirs)
    assert gain["interval"] == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())
    assert verdict(gain, "accuracy").startswith("No clear difference")
    assert "is worse" in verdict(paired_gain([0.5, 0.51], [0.7, 0.711]), "accuracy")


def test_the_config_in_the_work_folder_is_the_one_that_trained(cli, plain):
    cli("train", *plain, "--work-dir", "run", "--cfg-options", "model.class_weight=[1,2,3]")
    assert Config.fromfile("run/plain.py").model.class_weight == [1, 2, 3]
