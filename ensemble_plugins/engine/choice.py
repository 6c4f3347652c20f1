"""The config key ``choose``: settings of the model that short runs pick on the validation split."""

import copy
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from mmengine import Config
from mmengine.dist import is_main_process

from ensemble_plugins.core.checks import check_choice, check_weight
from ensemble_plugins.engine.config import DELETE, baseline_of, overridden, use_validation_split
from ensemble_plugins.engine.evaluate import headline
from ensemble_plugins.engine.fit import config_errors
from ensemble_plugins.engine.job import Job, lower_is_better
from ensemble_plugins.engine.merge_plan import shortened

FOLDER = "choice"
"""Holds a folder for each trial."""
Trial = Callable[[str, Config], dict[str, Any]]
"""Trains a config in the named folder, or recalls that run, and returns its metrics."""


def open_choices(config: Config) -> dict[str, list[Any]]:
    """Return the values to try for each setting that the config's model leaves out or empty."""
    given = config.get("choose") or {}
    if not isinstance(given, dict) or not isinstance(given.get("model", {}), dict):
        raise ValueError(f"choose must be None or like dict(model=dict(KEY=[...])), got {given!r}")
    for key in given:
        check_choice("key of choose", key, ("length", "metric", "model"))
    check_weight("choose.length", given.get("length", 1))
    choices = given.get("model", {})
    for key, values in choices.items():
        if not isinstance(values, list | tuple) or not values:
            raise ValueError(f"choose.model.{key} must list the values to try, got {values!r}")
    return {key: [*values] for key, values in choices.items() if config.model.get(key, {}) == {}}


def count_trials(config: Config) -> int:
    others = sum(len(values) - 1 for values in open_choices(config).values())
    return others and 1 + others


def settled(config: Config, chosen: Mapping[str, Any]) -> Config:
    """Return the config with ``chosen`` for the settings that it left open."""
    model = {key: chosen[key] for key in open_choices(config) if key in chosen}
    return overridden(config, {"model": model, "choose": DELETE})


def _trial_config(config: Config, settings: dict[str, Any]) -> Config:
    """Return a short run of the single model, which is the same for every arm and seed."""
    dropped = dict.fromkeys(("choose", "all_data", "validate"), DELETE)
    trial = overridden(
        baseline_of(config), {"model": settings, "randomness": {"seed": 0}, **dropped}
    )
    use_validation_split(trial)
    return shortened(trial, config.choose.get("length", 1))


def _can_validate(job: Job, trial: Config) -> bool:
    probe = copy.deepcopy(trial)
    try:
        for split in ("train", "val") if "split" in probe.train_dataloader.dataset else ():
            probe.train_dataloader.dataset.split = split
            with config_errors():
                job.configure(probe, None)
    except ValueError as error:
        warnings.warn(f"`choose` takes its first values untried, since {error}", stacklevel=1)
        return False
    return True


def choose(job: Job, config: Config, run: Trial) -> dict[str, Any]:
    """Return the chosen ``settings``, and the ``trials``.

    One setting is varied at a time, with the best so far for the others. A value must beat the
    first of its list, and one that the backbone cannot take, or that diverges, is passed over.
    """
    choices = open_choices(config)
    best = {key: values[0] for key, values in choices.items()}
    trials: list[dict[str, Any]] = []
    if not count_trials(config) or not _can_validate(job, _trial_config(config, best)):
        return {"settings": best, "trials": trials}
    metric = config.choose.get("metric") or config.get("metric", job.METRIC)
    sign = -1 if lower_is_better(metric) else 1

    def merit(settings: dict[str, Any]) -> float:
        trials.append({"settings": settings, "score": None})
        metrics = run(f"trial{len(trials) - 1}", _trial_config(config, settings))
        trials[-1]["score"] = headline(metrics, metric)
        return sign * trials[-1]["score"]

    highest = merit(best)
    for key, (_, *others) in choices.items():
        for value in others:
            try:
                if (score := merit(best | {key: value})) > highest:
                    highest, best = score, best | {key: value}
            except ValueError as error:
                _say(f"{key}={value} is passed over: {error}")
    _say(", ".join(f"model.{key}={value}" for key, value in best.items()))
    return {"settings": best, "metric": metric, "trials": trials}


def _say(text: str) -> None:
    if is_main_process():
        print(f"choose: {text}", file=sys.stderr)
