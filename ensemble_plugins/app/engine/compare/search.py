"""Searching one arm's settings on the validation split, with Optuna."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

from mmengine import Config

from ensemble_plugins.app.engine.runner.hooks.divergence import DivergedError
from ensemble_plugins.app.engine.trials import Trials

MAX_TRIALS = 1000
_DEFAULT_SPACE = {"optim_wrapper": {"optimizer": {"lr": 4}}}
_RANDOM_TRIALS = 4

Ranges = dict[str, tuple[float, float]]


def _leaves(node: Any, *path: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(node, Mapping):
        for key, value in node.items():
            yield from _leaves(value, *path, key)
    elif node is not None:
        yield path, node


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _child(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, Mapping) else None


def search_ranges(arms: Mapping[str, Config]) -> dict[str, Ranges]:
    """Return each arm's range for every setting under the ensemble's ``tune`` that it has."""
    ranges: dict[str, Ranges] = {name: {} for name in arms}
    for path, spread in _leaves(arms["ensemble"].get("tune") or _DEFAULT_SPACE):
        key, pair = ".".join(path), isinstance(spread, list | tuple)
        low, high = (spread if len(spread) == 2 else (0, 0)) if pair else (1, spread)
        if not (path and _is_positive(low) and _is_positive(high) and low < high):
            raise ValueError(
                f"`tune` needs a factor above 1 or a range (low, high) above 0 for each "
                f"setting, but {key or 'it'} is {spread!r}"
            )
        for name, arm in arms.items():
            parent = reduce(_child, path[:-1], arm.to_dict())
            if pair and isinstance(parent, Mapping):
                ranges[name][key] = low, high
            elif _is_positive(value := _child(parent, path[-1])):
                ranges[name][key] = value / high, value * high
        if key not in ranges["ensemble"]:
            raise ValueError(
                f"cannot tune {key}, which the config does not set above 0: set it, or pass "
                f"--cfg-options tune.{key}=None"
            )
    if idle := [name for name in arms if not ranges[name]]:
        raise ValueError(
            f"{idle[0]} has none of the settings under `tune`, so the comparison would be unfair: "
            "add one that every arm has, such as optim_wrapper.optimizer.lr"
        )
    return ranges


def search(ranges: Ranges, count: int, trials: Trials) -> dict[str, Any]:
    """Make ``count`` trials, and return their record.

    Trial 0 changes nothing. The rest depend only on the scores before them, so a search that is
    started again asks for the runs that it already has.
    """
    import optuna

    verbosity = optuna.logging.get_verbosity()
    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=_RANDOM_TRIALS)
    optuna.logging.set_verbosity(optuna.logging.ERROR)  # it announces each study
    study = optuna.create_study(direction="maximize", sampler=sampler)
    optuna.logging.set_verbosity(verbosity)
    for number in range(count):
        trial, merit = study.ask() if number else None, -math.inf
        settings = {
            key: float(f"{trial.suggest_float(key, *bounds, log=True):.3g}")
            for key, bounds in ranges.items()
            if trial
        }
        with suppress(DivergedError):
            merit = trials.run(settings)
        if trial:
            study.tell(trial, merit)
    return trials.record
