"""Preparing a run, and taking it through its stages in a folder of its own."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from mmengine.dist import is_main_process

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.checkpoints.load_from import start_file
from ensemble_plugins.app.engine.config.editing import overridden
from ensemble_plugins.app.engine.config.epochs import with_schedule
from ensemble_plugins.app.engine.config.errors import config_errors
from ensemble_plugins.app.engine.data.checks import Digests, check_data
from ensemble_plugins.app.engine.data.framing import frame
from ensemble_plugins.app.engine.data.leaks import remove_leaks
from ensemble_plugins.app.engine.data.selection import read_alike
from ensemble_plugins.app.engine.data.splits import training_splits
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.runner.hooks.validation import validation_settings
from ensemble_plugins.app.engine.workdir import files, fingerprint
from ensemble_plugins.app.stored import earlier_runs
from ensemble_plugins.io.atomic import write_json

Stage = Callable[[Run, Any], Checkpoint]
"""Takes the checkpoint that the stage before it returned, and passes it on if it has no work."""


def _check_keys(run: Run) -> None:
    temperature, plan = run.config.get("calibrate"), run.plan
    teachers = run.config.get("teachers", run.config.model.get("teachers"))
    if run.config.get("unlabelled") and not teachers:
        raise ValueError("only teachers can label the images of --unlabelled: add --teacher NAME")
    asked = {
        "linear_probe": run.config.get("linear_probe"),
        "calibrate": temperature,
        "merge.bagging": plan and plan.bagging,
    }
    for key in (key for key, value in asked.items() if value and key not in run.job.config_keys):
        raise ValueError(f"a {run.config.job} config cannot have `{key}`: remove it")
    is_number = isinstance(temperature, int | float) and 0 < temperature < math.inf
    if not (is_number or temperature is None or temperature is False):
        raise ValueError(f"calibrate must be True, False or a number above 0, got {temperature!r}")


def prepare(run: Run) -> Run:
    """Return the run with its splits, and with all in its config that follows from its data."""
    _check_keys(run)
    config = overridden(run.config, {})
    with config_errors():
        read_alike(config)
        run.job.configure(config, None)  # which may find that no image is left to test on
        stored = run.work_dir / files.SETTINGS
        resumes = run.resume and not run.overwrite and stored.exists()
        frame(config, run.config, files.read_json(stored) if resumes else None)
        splits = remove_leaks(run.job, config, training_splits(config))
        if splits.train != config.train_dataloader:
            config.train_dataloader = splits.train
            run.job.configure(config, None)
    with config_errors():
        config = with_schedule(config)
    if validate := validation_settings(config):
        config.validate = validate | {"metric": validate["metric"] or run.metric}
    if config.get("calibrate") is True and not splits.validation:
        config.calibrate = False
    run = replace(run, has_auto_epochs=run.config.train_cfg.get("max_epochs") == "auto")
    return replace(run, config=config, splits=replace(splits, train=config.train_dataloader))


def _check_resumable(run: Run, settings: dict[str, Any] | None) -> None:
    if settings is None or not run.resume:
        return files.refuse_results(run.work_dir, resumable=settings is not None)
    path, finished = run.work_dir / files.SETTINGS, (run.work_dir / files.METRICS).exists()
    stored = files.read_json(path) if path.exists() else {}
    if earlier_runs.is_earlier(stored):
        changed = earlier_runs.differences(stored, settings, run.config, finished=finished)
    else:
        changed = fingerprint.differences(stored, settings, finished=finished)
    if changed:
        raise FileExistsError(
            f"the run in {run.work_dir} differs in {', '.join(changed)}: "
            "pass --overwrite, or another --work-dir"
        )


def run_stages(
    run: Run,
    stages: Sequence[Stage],
    checkpoint: Checkpoint | None = None,
    set_up: Sequence[Callable[[Run], Run]] = (),
) -> dict[str, Any]:
    """Return the metrics that the last stage leaves, or those of the same run, finished earlier.

    A run that is handed a checkpoint, as a merge of files is, cannot be resumed.
    """
    folder, resumable = run.work_dir, checkpoint is None
    with config_errors():
        digest = check_data(run.config, run.splits.loaders) if run.splits else Digests()
    settings = fingerprint.settings_of(run.config, run.device, digest) if resumable else None
    with files.locked(folder):
        files.refuse_foreign_files(folder)
        for member in checkpoint.members if checkpoint else ():
            files.refuse_to_lose(member.path, folder)
        if run.overwrite and run.config.get("load_from"):
            files.refuse_to_lose(start_file(run.config.load_from), folder)
        if files.has_results(folder) and not run.overwrite:
            _check_resumable(run, settings)
            if (folder / files.METRICS).exists():
                return files.read_json(folder / files.METRICS)
        with (
            files.replacing_results(folder, resumable=resumable) if run.overwrite else nullcontext()
        ):
            if settings and is_main_process():
                write_json(folder / files.SETTINGS, settings)
            for step in set_up:
                run = step(run)
            for stage in stages:
                checkpoint = stage(run, checkpoint)
    assert checkpoint is not None
    return checkpoint.meta["metrics"]
