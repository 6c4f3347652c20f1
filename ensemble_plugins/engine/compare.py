"""Training a config beside its baseline and rivals, over several seeds."""

import statistics
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import is_main_process

from ensemble_plugins.core.checks import MAX_MEMBERS, check_count
from ensemble_plugins.engine import choice, workdir
from ensemble_plugins.engine.compare_runs import Runs
from ensemble_plugins.engine.config import (
    baseline_of,
    overridden,
    use_validation_split,
    validates_on_test_data,
)
from ensemble_plugins.engine.evaluate import headline
from ensemble_plugins.engine.fit import config_errors
from ensemble_plugins.engine.job import Job, lower_is_better
from ensemble_plugins.engine.merge_plan import Plan
from ensemble_plugins.engine.merging import member_folder
from ensemble_plugins.engine.report import write_report
from ensemble_plugins.engine.tune import MAX_TRIALS, search, search_ranges
from ensemble_plugins.engine.verdict import paired_gain, share_kept, verdict
from ensemble_plugins.io.atomic import write_json

FORMAT_VERSION = 1
_CEILING_MEMBERS = 4


def _summary(runs: list[dict[str, Any]], metric: str) -> dict[str, Any]:
    scores = [headline(run, metric) for run in runs]
    return {
        "scores": scores,
        "mean": statistics.fmean(scores),
        "deviation": statistics.stdev(scores) if len(scores) > 1 else None,
        "train_seconds": [run["train_seconds"] for run in runs],
        "parameters": runs[0]["parameters"],
        "flops": runs[0]["flops"],
        "per_class": {
            name: statistics.fmean(run["per_class"][name] for run in runs)
            for name in runs[0].get("per_class", ())
            if all(run.get("per_class", {}).get(name) is not None for run in runs)
        },
    }


def arms_of(config: Config) -> dict[str, Config]:
    if not config.get("baseline") and not config.get("merge"):
        raise ValueError(
            "the config has no `baseline`: add the overrides that make the stock model"
        )
    rivals = config.get("rivals") or {}
    taken = ["baseline", "ensemble", *[choice.FOLDER] * bool(config.get("choose"))]
    if clashes := [name for name in rivals if name in taken or not name.isidentifier()]:
        raise ValueError(f"a rival cannot be called {clashes[0]!r}: rename it")
    baseline = baseline_of(config)
    arms = {"ensemble": overridden(config, {}), "baseline": baseline}
    return arms | {name: overridden(baseline, changes) for name, changes in rivals.items()}


class _Comparison:
    def __init__(
        self, runs: Runs, config: Config, seeds: int, split: str, tune: int | None
    ) -> None:
        check_count("--seeds", seeds)
        self.runs, self.seeds, self.split, self.tune = runs, seeds, split, tune
        self.arms, self.metric = arms_of(config), config.get("metric", runs.job.METRIC)
        self.tuning: dict[str, dict[str, Any]] = {}
        self.choice: dict[str, Any] = {}
        self.singles = config.get("ceiling")
        if self.singles is not None:
            check_count("ceiling", self.singles, MAX_MEMBERS)
        if tune is not None:
            check_count("--tune", tune, MAX_TRIALS)
            if split == "test" and validates_on_test_data(config):
                raise ValueError(
                    "--tune would choose settings on the test set, which val_dataloader reads "
                    "too: give it annotations of its own"
                )
        configured = overridden(config, {})
        with config_errors():
            runs.job.configure(configured, None)
        if configured.get("all_data"):
            raise ValueError("all the images train, which leaves none to compare on: use `train`")
        self.ranges = search_ranges(self.arms) if tune else {}

    def folder(self, seed: int) -> str:
        return f"{f'tuned{self.tune}/' if self.tune else ''}seed{seed}"

    def config(self, name: str, seed: int, split: str, settings: dict[str, float]) -> Config:
        arm = overridden(self.arms[name], {"randomness": {"seed": seed}})
        arm.merge_from_dict(settings)
        if split == "val":
            use_validation_split(arm)
        return arm

    def final_config(self, name: str, seed: int) -> Config:
        return self.config(name, seed, self.split, self.tuning.get(name, {}).get("settings", {}))

    def trial(self, name: str, folder: str, config: Config) -> dict[str, Any]:
        metrics = self.runs.metrics(name, folder, config)
        workdir.drop_weights(self.runs.work_dir / name / folder)
        return metrics

    def try_out(self, name: str, number: int, settings: dict[str, float]) -> float:
        config = self.config(name, 0, "val", settings)
        return headline(self.trial(name, f"trial{number}", config), self.metric)

    def settle(self) -> None:
        """Give every arm the settings that the baseline's trials choose."""
        config, run = self.arms["ensemble"], partial(self.trial, choice.FOLDER)
        self.choice = choice.choose(self.runs.job, config, run) if config.get("choose") else {}
        if self.choice.get("trials") and self.split == "val":
            warnings.warn(
                "`choose` read the images that score, which flatters every arm", stacklevel=1
            )
        chosen = self.choice.get("settings", {})
        self.arms = {name: choice.settled(arm, chosen) for name, arm in self.arms.items()}

    def train(self) -> dict[str, dict[str, Any]]:
        """Make every run, and return each arm's summary."""
        finals = [(name, seed) for seed in range(self.seeds) for name in self.arms]
        extras = [("baseline", seed) for seed in range(self.seeds, self.singles or 0)]
        trials = [(name, f"trial{n}") for name in self.arms for n in range(self.tune or 0)]
        trials += [
            (choice.FOLDER, f"trial{n}") for n in range(choice.count_trials(self.arms["ensemble"]))
        ]
        self.runs.announce(trials + [(name, self.folder(seed)) for name, seed in finals + extras])
        self.settle()
        for name, ranges in self.ranges.items():
            options = {"lower_is_better": lower_is_better(self.metric)}
            self.tuning[name] = search(
                ranges, self.tune or 0, partial(self.try_out, name), **options
            )
        results: dict[str, list[dict[str, Any]]] = {name: [] for name in self.arms}
        for name, seed in finals + extras:
            results[name].append(
                self.runs.metrics(name, self.folder(seed), self.final_config(name, seed))
            )
            headline(results[name][-1], self.metric)  # a wrong name shows after the first run
        folders = [self.folder(seed) for seed in range(self.seeds)]
        return {
            name: _summary(runs[: self.seeds], self.metric)
            | {"runs": [f"{name}/{f}" for f in folders]}
            for name, runs in results.items()
        }

    def ceiling(self, summaries: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
        """Score a true ensemble: of each merged run's members, or else of the baseline's seeds."""
        plan = Plan.of(self.arms["ensemble"])
        if plan and self.singles is None:
            arm, notes = "ensemble", summaries["ensemble"]["runs"]
            names = [member_folder(plan, plan.rounds - 1, n) for n in range(plan.members)]
            groups = [[f"{run}/{workdir.STAGES}/{name}" for name in names] for run in notes]
        else:
            arm, count = "baseline", self.singles or min(self.seeds, _CEILING_MEMBERS)
            groups = [[f"baseline/{self.folder(seed)}" for seed in range(count)]]
            notes = groups[0][-1:]
            if count < 2:
                return None
        scores = []
        for group, note in zip(groups, notes, strict=True):
            metrics = self.runs.together(group, self.final_config(arm, 0), note)
            if not metrics or metrics.get(self.metric) is None:  # as for a test loop's own metric
                return None
            scores.append(metrics[self.metric])
        assert metrics
        ours, single = (summaries[name]["mean"] for name in ("ensemble", "baseline"))
        return {
            "of": "members" if arm == "ensemble" else "baselines",
            "members": metrics["members"],
            "scores": scores,
            "mean": statistics.fmean(scores),
            "flops": metrics["members"] * summaries[arm]["flops"],
            "share_kept": share_kept(ours, single, statistics.fmean(scores), self.metric),
        }


def compare_runs(
    runs: Runs, config: Config, *, seeds: int, split: str, tune: int | None = None
) -> dict[str, Any]:
    """Return what ``comparison.json`` holds, from the runs that ``runs`` makes or recalls."""
    work = _Comparison(runs, config, seeds, split, tune)
    summaries, metric = work.train(), work.metric
    ours = summaries["ensemble"]["scores"]
    gains = {name: paired_gain(ours, arm["scores"], metric) for name, arm in summaries.items()}
    del gains["ensemble"]
    best = min(gains, key=lambda name: gains[name]["mean"])
    return {
        "format_version": FORMAT_VERSION,
        "metric": metric,
        "split": split,
        "seeds": list(range(seeds)),
        "baseline": summaries["baseline"],
        "ensemble": summaries["ensemble"],
        "rivals": {
            name: {**summaries[name], "gain": gains[name]} for name in config.get("rivals") or ()
        },
        "ceiling": work.ceiling(summaries),
        "tuning": work.tuning,
        "choice": work.choice,
        "gain": gains["baseline"],
        "best_rival": best,
        "verdict": verdict(gains[best], metric, best),
    }


def compare(
    job: Job,
    config: Config,
    work_dir: Path,
    *,
    seeds: int,
    split: str,
    device: str,
    overwrite: bool = False,
    tune: int | None = None,
) -> dict[str, Any]:
    """Train every arm with seeds 0, 1, ..., reusing the runs that ``work_dir`` already holds.

    With ``tune``, each arm first gets that many trials on the validation split.
    """
    with workdir.locked(work_dir):
        runs = Runs(job, work_dir, device, overwrite)
        comparison = compare_runs(runs, config, seeds=seeds, split=split, tune=tune)
        if is_main_process():
            write_json(work_dir / "comparison.json", comparison)
            write_report(job, comparison, work_dir)
    return comparison
