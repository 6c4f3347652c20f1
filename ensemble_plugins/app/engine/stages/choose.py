"""The config key ``choose``: settings of the model that short runs pick on the validation split."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mmengine import Config
from mmengine.dist import is_main_process

from ensemble_plugins.app.engine.checkpoints.load_from import stored_config
from ensemble_plugins.app.engine.config.editing import (
    DELETE,
    baseline_of,
    overridden,
    section,
    shortened,
)
from ensemble_plugins.app.engine.config.epochs import with_epochs
from ensemble_plugins.app.engine.config.errors import config_errors
from ensemble_plugins.app.engine.data.splits import tested_on_validation, why_no_validation
from ensemble_plugins.app.engine.learning_rate import with_learning_rate
from ensemble_plugins.app.engine.pipeline import prepare, run_stages
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.stages.evaluate import evaluate
from ensemble_plugins.app.engine.stages.fit import fit
from ensemble_plugins.app.engine.trials import Trials
from ensemble_plugins.app.engine.workdir import files
from ensemble_plugins.core.checks import check_weight
from ensemble_plugins.io.atomic import write_json
from ensemble_plugins.io.progress import say

FOLDER = "choice"
"""Holds a folder for each trial."""


def open_choices(config: Config) -> dict[str, list[Any]]:
    """Return the values to try for each setting that the config's model leaves out or empty."""
    given = section(config, "choose", {"length": 1, "metric": None, "model": {}})
    if not isinstance(choices := given["model"] if given else {}, dict):
        raise ValueError(f"choose must be None or like dict(model=dict(KEY=[...])), got {given!r}")
    check_weight("choose.length", given["length"] if given else 1)
    for key, values in choices.items():
        if not isinstance(values, list | tuple) or not values:
            raise ValueError(f"choose.model.{key} must list the values to try, got {values!r}")
    return {key: [*values] for key, values in choices.items() if config.model.get(key, {}) == {}}


def count_trials(config: Config) -> int:
    others = sum(len(values) - 1 for values in open_choices(config).values())
    return others and 1 + others


def with_choices(config: Config, chosen: Mapping[str, Any]) -> Config:
    """Return the config with ``chosen`` for the settings that it left open."""
    model = {key: chosen[key] for key in open_choices(config) if key in chosen}
    return overridden(config, {"model": model, "choose": DELETE})


def following_load_from(config: Config) -> Config:
    """Take what is left to choose from a ``load_from`` of this job, whose weights depend on it."""
    source = config.get("choose") and config.get("load_from")
    stored = stored_config(source) if source else {}
    return with_choices(config, stored["model"]) if stored.get("job") == config.job else config


def _trial_config(run: Run, settings: dict[str, Any]) -> Config:
    """Return a short run of the single model, which is the same for every arm and seed."""
    changes: dict[str, Any] = dict.fromkeys(
        ("choose", "all_data", "calibrate", "merge", "validate"), DELETE
    )
    trial = overridden(
        baseline_of(run.config), changes | {"model": settings, "randomness": {"seed": 0}}
    )
    trial = tested_on_validation(trial)
    if trial.train_cfg.get("max_epochs") == "auto":  # which counts a configured data set
        run.job.configure(configured := overridden(trial, {}), None)
        trial.train_cfg = with_epochs(configured).train_cfg
    return shortened(trial, run.config.choose.get("length", 1))


def search_choices(run: Run, train: Callable[[str, Config], dict[str, Any]]) -> dict[str, Any]:
    """Return the chosen ``settings``, and the ``trials``, which ``train`` makes or recalls.

    One setting is varied at a time, with the best so far for the others. A value must beat the
    first of its list, and one that the backbone cannot take, or that diverges, is passed over.
    """
    config, choices = run.config, open_choices(run.config)
    first = {key: values[0] for key, values in choices.items()}
    if not count_trials(config):
        return {"settings": first, "trials": []}
    with config_errors():
        run.job.configure(probe := overridden(config, {"all_data": DELETE}), None)
        cause = why_no_validation(probe)
    if cause:
        warnings.warn(f"`choose` takes its first values untried, since {cause}", stacklevel=1)
        return {"settings": first, "trials": []}
    metric = config.choose.get("metric") or run.metric
    seconds = []

    def timed(name: str, settings: dict[str, Any]) -> dict[str, Any]:
        metrics = train(name, _trial_config(run, settings))
        seconds.append(metrics.get("train_seconds", 0))
        return metrics

    trials = Trials(metric, timed)
    trials.run(first)
    for key, (_, *others) in choices.items():
        for value in others:
            try:
                trials.run(trials.record["settings"] | {key: value})
            except ValueError as error:
                say(f"choose: {key}={value} is passed over: {error}")
    say("choose: " + ", ".join(f"model.{k}={v}" for k, v in trials.record["settings"].items()))
    return {**trials.record, "metric": metric, "seconds": sum(seconds)}


def choose(run: Run) -> Run:
    """Return the run with what its config leaves open settled."""
    run = replace(run, config=following_load_from(run.config))
    if not open_choices(run.config):
        return replace(run, config=with_choices(run.config, {}))
    prepare(run)  # what would stop the run stops it before its trials
    resume = run.resume and not run.overwrite

    def train(name: str, config: Config) -> dict[str, Any]:
        place = run.work_dir / FOLDER / name, run.device, f"{FOLDER}/{name}"
        trial = prepare(Run(run.job, config, *place, resume=resume, overwrite=not resume))
        metrics = run_stages(trial, (fit, evaluate), set_up=[with_learning_rate])
        files.drop_weights(trial.work_dir)
        return metrics

    with files.locked(run.work_dir):
        files.refuse_foreign_files(run.work_dir)
        files.refuse_foreign(run.work_dir / FOLDER / files.CHOICE)
        if files.has_results(run.work_dir) and not (run.resume or run.overwrite):
            files.refuse_results(run.work_dir, resumable=True)
        record = search_choices(run, train)
        if is_main_process():
            write_json(run.work_dir / FOLDER / files.CHOICE, {"format_version": 1, **record})
    notes = {"choice": {"settings": record["settings"], "seconds": record.get("seconds", 0)}}
    return replace(run, config=with_choices(run.config, record["settings"]), notes=notes)
