"""Running a study through ``compare``, with each finished run's scores kept in the repository."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine import Config

from benchmarks.suite import timm_distillation  # noqa: F401 - registers its hook
from benchmarks.suite.manifest import Study
from benchmarks.suite.splits import UNLABELLED
from ensemble_plugins.app.api.jobs import job_named
from ensemble_plugins.app.engine.compare.arms import arms_of
from ensemble_plugins.app.engine.compare.comparison import compare_runs
from ensemble_plugins.app.engine.compare.runs import Runs
from ensemble_plugins.app.engine.config.editing import (
    DELETE,
    baseline_of,
    nested_dicts,
    set_data_root,
)
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.engine.data.selection import set_default
from ensemble_plugins.app.engine.run import Run

_NOT_THE_RECIPE = ("baseline", "ceiling", "checkpoint_seconds", "rivals", "tune")


def recipe_digest(config: Config) -> str:
    """Return a digest of an arm's settings, wherever its data lies."""
    settings = {k: v for k, v in config.to_dict().items() if k not in _NOT_THE_RECIPE}
    for node in nested_dicts(settings):
        node.pop("data_root", None)
        node.pop("widerface", None)
        node.pop("unlabelled", None)
        node.pop("stable_splits", None)  # the same in every study
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


class KeptRuns(Runs):
    """Takes a run's scores from the repository where they are of the same recipe."""

    def __init__(self, study: Study, data_set: str, run: Run) -> None:
        super().__init__(run)
        self.study, self.data_set = study, data_set

    def _plan(self, arms: Mapping[str, Config]) -> float:
        """Make no forecast, whose trial steps would add to a study's time."""
        return 1.0

    def _recall(self, arm: str, folder: str, config: Config) -> dict[str, Any] | None:
        stored = self.study.stored(self.data_set, arm, folder)
        return stored if stored and stored["recipe"] == recipe_digest(config) else None

    def _keep(self, arm: str, folder: str, config: Config, metrics: dict[str, Any]) -> None:
        scores = {key: value for key, value in metrics.items() if key != "per_class"}
        self.study.store(self.data_set, arm, folder, {"recipe": recipe_digest(config), **scores})

    def is_finished(self, arm: str, folder: str) -> bool:
        return self.study.stored(self.data_set, arm, folder) is not None

    def metrics(self, arm: str, folder: str, config: Config) -> dict[str, Any]:
        if not (metrics := self._recall(arm, folder, config)):
            self._keep(arm, folder, config, metrics := super().metrics(arm, folder, config))
        return metrics

    def teachers(self, config: Config) -> dict[str, Any]:
        if not (scores := self._recall("teachers", "scores", config)):
            self._keep("teachers", "scores", config, scores := super().teachers(config))
        return scores

    def together(self, folders: Sequence[str], config: Config, note: str) -> dict[str, Any] | None:
        name = f"of{len(folders)}"
        metrics = self._recall("ceiling", name, config)
        if not metrics and (metrics := super().together(folders, config, note)):
            self._keep("ceiling", name, config, metrics)
        return metrics


def _overrides(base: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = dict.fromkeys(base.keys() - wanted.keys(), DELETE)
    for key, value in wanted.items():
        if key in base and base[key] == value:  # such as a data_root, which is set later
            continue
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            value = _overrides(base[key], value)
        changes[key] = value
    return changes


def study_config(study: Study, rivals: Sequence[str]) -> Config:
    """Return the study's config, with the named arms as its rivals."""
    config = load_config(study.config, study.options)
    baseline = arms_of(config)["baseline"].to_dict()
    own, config.rivals = config.get("rivals"), {}
    for name in rivals:
        arm = study.arms[name]
        if arm.rival or arm.changes:
            config.rivals[name] = arm.changes or own[name]
            continue
        wanted = load_config(arm.config or study.config, [*study.options, *arm.options])
        wanted = (baseline_of(wanted) if arm.stock else wanted).to_dict()
        config.rivals[name] = {
            key: value
            for key, value in _overrides(baseline, wanted).items()
            if key not in _NOT_THE_RECIPE
        }
    return config


def run_study(
    study: Study,
    data_set: str,
    data: Path,
    work_dir: Path,
    device: str,
    arms: Sequence[str] = (),
    most_seeds: int | None = None,
) -> None:
    """Make the runs that are missing, of every arm or of the two main ones and ``arms``."""
    study = replace(study, options=[*study.options, *study.set_options.get(data_set, ())])
    others = [name for name in arms or study.arms if name not in ("ensemble", "baseline")]
    most = min(study.seeds, most_seeds or study.seeds)
    counts = {name: min(study.arms[name].seeds or most, most) for name in others}
    for seeds in sorted({most, *counts.values()}, reverse=True):
        config = study_config(study, [name for name in others if counts[name] == seeds])
        config.metric, config.ceiling = study.metric, study.ceiling
        set_data_root(config, data)
        if study.unlabelled:
            config.unlabelled = str(data.with_name(UNLABELLED))
        set_default(config, stable_splits=False)  # exact shares, of data that never grows
        run = Run(job_named(config.job), config, work_dir / study.name / data_set, device)
        runs = KeptRuns(study, data_set, run)
        print(compare_runs(runs, seeds=seeds, split=study.split)["verdict"])
