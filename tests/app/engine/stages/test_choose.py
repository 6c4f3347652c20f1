"""The config key ``choose``."""

import json
from pathlib import Path

import pytest

from ensemble_plugins.app.api.jobs import job_named
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import set_data_root
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.runner.hooks.divergence import DivergedError
from ensemble_plugins.app.engine.stages.choose import search_choices, with_choices

CONFIG = """
_base_ = {base!r}
model = dict(name="test_resnet", pretrained=False, embedding_size=24)
choose = dict(model=dict(dropped_blocks=[1, 0, 99]))
train_dataloader = dict(batch_size=10, sampler=dict(images=20), dataset=dict(size=32))
test_dataloader = dict(dataset=dict(size=32))
train_cfg = dict(max_epochs=2)
amp = False
"""


@pytest.fixture
def short(cli, tmp_path, write_classes, request):
    write_classes(tmp_path / "data", classes=8)
    base = request.config.rootpath / "configs/retrieval/ablations/averaged_resnet18.py"
    Path("short.py").write_text(CONFIG.format(base=str(base)))
    few = "model.trained_blocks=1", "model.pooling=auto", "model.initialisation=whiten"
    return "short.py", "--data", "data", "--cfg-options", *few, "model.base_loss.alpha=3"


def loaded(*options):
    config = load_config("short.py", options)
    set_data_root(config, Path("data"))
    return config


def test_each_setting_is_tried_on_the_best_so_far_by_the_single_model(short):
    config, seen = loaded("randomness.seed=5", "all_data=True"), []
    config.choose.model = {"dropped_blocks": [0, 1, 2], "pooling": ["auto", "stock"]}

    def run(_folder, trial):
        seen.append((trial.model.dropped_blocks, trial.model.pooling))
        assert (trial.model.members, trial.randomness.seed, trial.train_cfg.max_epochs) == (1, 0, 1)
        splits = trial.train_dataloader.dataset.split, trial.test_dataloader.dataset.split
        assert splits == ("train", "val")
        assert not {"merge", "choose", "all_data"} & set(trial)
        if trial.model.dropped_blocks == 2:
            raise DivergedError("not finite")
        return {"map@r": trial.model.dropped_blocks}

    record = search_choices(Run(job_named("retrieval"), config, Path("run"), "cpu"), run)
    assert seen == [(0, "auto"), (1, "auto"), (2, "auto"), (1, "stock")]
    assert record["settings"] == {"dropped_blocks": 1, "pooling": "auto"}  # a tie changes nothing
    assert [trial["score"] for trial in record["trials"]] == [0, 1, None, 1]


def test_a_setting_that_the_user_gives_is_kept(short):
    config = with_choices(
        loaded("model.dropped_blocks=2"), {"dropped_blocks": 1, "pooling": "stock"}
    )
    assert (config.model.dropped_blocks, config.model.pooling) == (2, "stock")


def test_a_chosen_model_resumes_tests_and_starts_another(cli, short):
    metrics = cli.json("train", *short, "--work-dir", "run")
    record = json.loads(Path("run/choice/choice.json").read_text())
    first, second, impossible = (trial["score"] for trial in record["trials"])
    dropped = Checkpoint.read("run/final.pth").config["model"]["dropped_blocks"]
    assert (dropped, impossible) == (int(first >= second), None)
    assert not list(Path("run/choice").rglob("*.pth"))
    assert "already holds a run" in cli.error("train", *short, "--work-dir", "run")
    assert cli.json("train", *short, "--work-dir", "run", "--resume") == metrics
    tested = cli.json("test", short[0], "run/final.pth", *short[1:])
    assert tested["map@r"] == pytest.approx(metrics["map@r"])
    again = cli.json("train", *short, "load_from=run/final.pth", "--work-dir", "again")
    assert again["parameters"] == metrics["parameters"]
    assert not Path("again/choice").exists()


def test_compare_chooses_once_for_every_arm(cli, short):
    cli("compare", *short, "rivals=None", "--seeds", 1, "--work-dir", "run")
    chosen = json.loads(Path("run/comparison.json").read_text())["choice"]["settings"]
    assert list(Path("run").rglob("choice")) == [Path("run/choice")]
    for arm in ("ensemble", "baseline"):
        model = Checkpoint.read(f"run/{arm}/seed0/final.pth").config["model"]
        assert model["dropped_blocks"] == chosen["dropped_blocks"]


def test_too_few_classes_to_validate_take_the_first_values(short, write_classes):
    config = loaded()
    set_data_root(config, write_classes(Path("few"), classes=4))
    with pytest.warns(UserWarning, match="first values untried"):
        record = search_choices(
            Run(job_named("retrieval"), config, Path("run"), "cpu"), pytest.fail
        )
    assert record["settings"]["dropped_blocks"] == 1


@pytest.mark.parametrize(
    ("option", "cause"),
    [("choose.lenght=1", "key of choose"), ("choose.model.dropped_blocks=1", "must list")],
)
def test_a_bad_choice_names_its_key(cli, short, option, cause):
    assert cause in cli.error("train", *short, option)


def test_the_default_classifier_has_no_teachers_and_its_baseline_chooses_a_dropout(
    cli, write_classes
):
    sizes = [f"{part}_dataloader.dataset.size=32" for part in ("train", "test")]
    short = "model.pretrained=False", "auto_epochs.min_steps=1", "auto_epochs.passes=1", "amp=False"
    data = "--data", write_classes(Path("data"), images=12), "--model", "test_resnet"
    run = "--seeds", 1, "--work-dir", "run", "--cfg-options", *sizes, *short
    cli("compare", "classification/ensemble_resnet18", *data, *run)
    found = json.loads(Path("run/comparison.json").read_text())
    ours, single = (
        Checkpoint.read(Path(f"run/{arm}/seed0/final.pth")).config
        for arm in ("ensemble", "baseline")
    )
    assert [trial["settings"]["dropout"] for trial in found["choice"]["trials"]] == [0, 0.6, 0.9]
    assert single["model"]["dropout"] == found["choice"]["settings"]["dropout"]
    assert "dropout" not in ours["model"]
    assert found["teachers"] == []
