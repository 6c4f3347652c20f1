"""Stating a command's time, and fitting it into --time."""

import json
import re
from pathlib import Path

import pytest
import torch

import ensemble_plugins
from ensemble_plugins.app.engine.timing import budget, forecast
from ensemble_plugins.io import progress


@pytest.fixture
def a_minute_a_step(monkeypatch):
    """With these speeds the real clock hardly counts, so no test depends on the machine."""
    monkeypatch.setattr(budget, "measure_pace", lambda run: forecast.Pace(step=60))
    monkeypatch.setattr(forecast, "_FORWARD", 0)


def weights(folder):
    return torch.load(Path(folder, "final.pth"), weights_only=True)["state_dict"]


def epochs(folder):
    return torch.load(Path(folder, "final.pth"), weights_only=True)["meta"]["epoch"]


@pytest.mark.parametrize("job", ["classification", "retrieval", "detection"])
def test_a_limit_is_forecast_from_real_steps_which_leave_the_training_as_it_was(
    job, cli, small_demos, capsys
):
    config = (
        f"{job}/{dict(classification='split_head', retrieval='bier', detection='grid')[job]}_demo"
    )
    settings = {"data": small_demos(job), "cfg_options": {"train_cfg.max_epochs": 1, "amp": False}}
    ensemble_plugins.train(config, work_dir="timed", time="9h", **settings)
    said = capsys.readouterr().err
    assert said.index("This takes about") < said.index("train timed")
    ensemble_plugins.train(config, work_dir="plain", **settings)
    assert capsys.readouterr().err.count("This takes about") == 1
    torch.testing.assert_close(weights("timed"), weights("plain"), rtol=0, atol=0)


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    return now


def test_without_a_limit_the_total_follows_from_the_first_steps(clock, capsys):
    with progress.whole_command():
        progress.current_command().steps = 900
        training = progress.Progress("train", 300, trains=True)
        for step in range(1, 9):
            clock[0] += 60 if step == 1 else 2
            training.update(step)
    assert "This takes about 0:30:58 in all" in capsys.readouterr().err


def test_work_before_the_first_step_is_refused_once_it_would_pass_the_limit(clock):
    with progress.whole_command():
        progress.current_command().deadline = 60
        passing, clock[0] = progress.Progress("teacher", 100), 20
        with pytest.raises(ValueError, match="teacher alone takes 0:33:00 more"):
            passing.update(1)


def test_the_total_of_a_comparison_covers_every_run(cli, plain, a_minute_a_step, capsys):
    options = {"baseline.model.label_smoothing": 0.1, "baseline.train_cfg.max_epochs": 1}
    ensemble_plugins.compare(
        plain[0], data="data", work_dir="run", seeds=2, cfg_options=options, time="9h"
    )
    said = capsys.readouterr().err
    steps = sum(map(int, re.findall(r"train \S+/seed\d: (\d+)/\1", said)))
    hours, minutes = map(int, re.search(r"This takes about (\d+):(\d+):", said).groups())
    assert 60 * hours + minutes == steps > 0


def test_a_limit_shrinks_all_arms_alike_and_the_same_command_reuses_them(
    cli, plain, a_minute_a_step, monkeypatch
):
    options = "train_cfg.max_epochs=20", "baseline.model.label_smoothing=0.1"
    command = "compare", *plain, "--work-dir", "run", "--seeds", 1, "--time", "31m"
    cli(*command, "--cfg-options", *options)
    assert epochs("run/ensemble/seed0") == epochs("run/baseline/seed0") == 5  # of 3 steps each
    before = Path("run/comparison.json").read_text()
    monkeypatch.setattr(budget, "measure_pace", None)
    cli(*command, "--cfg-options", *options)
    assert Path("run/comparison.json").read_text() == before


def test_a_run_that_fits_keeps_its_schedule(cli, plain, a_minute_a_step):
    cli("train", *plain, "--work-dir", "run", "--time", "1h30m")
    assert epochs("run") == 2
    assert json.loads(Path("run/budget.json").read_text())["max_seconds"] == 5400


def test_a_limit_below_one_epoch_is_refused_with_the_time_needed(cli, plain, a_minute_a_step):
    assert "one epoch takes about 0:03:" in cli.error("train", *plain, "--time", "1m")


@pytest.mark.parametrize("text", ["30", "soon", "0m"])
def test_a_time_needs_a_unit(cli, plain, text):
    assert "as in 30m" in cli.error("train", *plain, "--time", text)


def test_a_terminal_shows_one_bar_for_all_the_work(monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with progress.whole_command():
        command = progress.current_command()
        command.steps, command.step_seconds = 600, 1
        for title in ("first", "second"):
            list(progress.track(range(3), title, 3))
        (task,) = command.bar.tasks
        assert task.description.startswith("second 3/3")
        assert task.percentage < 50


@pytest.mark.parametrize("again", [("train",), ("train", "--resume"), ("compare", "--seeds", 1)])
def test_an_interrupted_runs_share_is_not_another_runs(cli, plain, a_minute_a_step, again):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    options = *plain, "--work-dir", "run", "--time", "31m", "--cfg-options"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ensemble_plugins.app.engine.stages.fit.build_trainer", interrupt)
        assert "interrupted" in cli.error("train", *options, "train_cfg.max_epochs=200")
    cli(*again, *options, "train_cfg.max_epochs=2", "baseline.model.label_smoothing=0.1")
    assert epochs("run" if again[0] == "train" else "run/ensemble/seed0") == 2
    assert json.loads(Path("run/budget.json").read_text())["share"] == 1


def test_a_users_budget_file_is_kept(cli, plain, a_minute_a_step):
    Path("budget.json").write_text('{"euros": 5}')
    command = "train", *plain, "--work-dir", ".", "--time", "1h", "--overwrite"
    assert "budget.json is not a run's" in cli.error(*command)
    assert Path("budget.json").read_text() == '{"euros": 5}'
