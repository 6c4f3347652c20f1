"""A run deletes and replaces only what a run wrote."""

import time
from pathlib import Path

import pytest
import torch

from ensemble_plugins.app.engine.workdir import files

HERE = "--work-dir", "run", "--overwrite"


def write(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"mine": 1}')
    return [*map(Path, names)]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *(("train", name) for name in ("final.pth", "last.pth", "stages/start/final.pth")),
        *(("train", name) for name in ("metrics.json", "details.json", "ceiling.json", ".lock")),
        *(("compare", name) for name in ("comparison.json", "report.html")),
    ],
)
def test_a_users_file_under_a_name_of_ours_stops_the_run(cli, plain, command, name):
    (path,) = write(f"run/{name}")
    options = "--cfg-options", "baseline.model.label_smoothing=0.1"
    assert "would be lost" in cli.error(command, *plain, *HERE, *options)
    assert path.read_text() == '{"mine": 1}'


def test_overwriting_takes_the_runs_own_files_and_no_others(cli, plain):
    cli("train", *plain, *HERE)
    logs = files.log_folders(Path("run"))[0]
    theirs = write(
        "run/.copies/photo.png",
        "run/20200101_000000/20200101_000000.log",
        "run/stages/mine/20200101_000000/notes.txt",
        logs / "notes.txt",
    )
    time.sleep(1)  # a log folder is named by the second
    cli("train", *plain, *HERE)
    assert all(path.exists() for path in theirs)
    assert [*logs.iterdir()] == [logs / "notes.txt"]


def test_a_trial_drops_its_own_weights_alone(tmp_path):
    paths = write(*(tmp_path / name / "final.pth" for name in (".", "stages/a", "kept")))
    for path in paths[0], paths[2]:
        torch.save({"meta": {"ensemble_plugins_version": "0.1"}}, path)
    files.drop_weights(tmp_path)
    assert [path.exists() for path in paths] == [False, True, True]


def test_a_model_of_ours_does_not_vouch_for_a_users_details(tmp_path):
    (details,) = write(tmp_path / "details.json")
    torch.save({"meta": {"ensemble_plugins_version": "0.1"}}, tmp_path / "final.pth")
    with pytest.raises(FileExistsError, match="json is not a run's"):
        files.refuse_foreign(details)
