"""Training a config beside its baseline and rivals, over several seeds."""

import statistics
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

from mmengine import Config
from mmengine.dist import is_main_process

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.compare.arms import arms_of
from ensemble_plugins.app.engine.compare.runs import Runs
from ensemble_plugins.app.engine.compare.search import MAX_TRIALS, search, search_ranges
from ensemble_plugins.app.engine.compare.statistics import paired_gain, share_kept, verdict
from ensemble_plugins.app.engine.config.editing import overridden
from ensemble_plugins.app.engine.config.errors import config_errors
from ensemble_plugins.app.engine.config.merge_plan import MergePlan
from ensemble_plugins.app.engine.data.splits import refuse_to_choose_on_test, tested_on_validation
from ensemble_plugins.app.engine.deploy.latency import latency_of
from ensemble_plugins.app.engine.learning_rate import is_auto, with_learning_rate
from ensemble_plugins.app.engine.metrics import headline
from ensemble_plugins.app.engine.pipeline import prepare
from ensemble_plugins.app.engine.reports.comparison import write_report
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.stages import choose
from ensemble_plugins.app.engine.teaching.fitting import has_committee
from ensemble_plugins.app.engine.timing.budget import with_share
from ensemble_plugins.app.engine.trials import Trials
from ensemble_plugins.app.engine.workdir import files
from ensemble_plugins.core.checks import MAX_MEMBERS, check_count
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


class _Comparison:
    def __init__(self, runs: Runs, seeds: int, split: str, tune: int | None) -> None:
        check_count("--seeds", seeds)
        config = choose.following_load_from(runs.run.config)
        self.runs, self.seeds, self.split, self.tune = runs, seeds, split, tune
        self.arms, self.metric = arms_of(config), runs.run.metric
        self.tuning: dict[str, dict[str, Any]] = {}
        self.choice: dict[str, Any] = {}
        self.singles = config.get("ceiling")
        if self.singles is not None:
            check_count("ceiling", self.singles, MAX_MEMBERS)
        if tune is not None:
            check_count("--tune", tune, MAX_TRIALS)
            if split == "test":
                refuse_to_choose_on_test(config, "--tune would choose settings")
        configured = overridden(config, {})
        with config_errors():
            runs.run.job.configure(configured, None)
        if configured.get("all_data"):
            raise ValueError("all the images train, which leaves none to compare on: use `train`")
        if tune and is_auto(configured):
            self._fix_rates(replace(runs.run, config=config))
        self.ranges = search_ranges(self.arms) if tune else {}

    def _fix_rates(self, run: Run) -> None:
        """Let the trials start from the rate that the range test finds."""
        found = with_learning_rate(prepare(run)).config.optim_wrapper
        rates = {key: found[key] for key in ("optimizer", "paramwise_cfg") if key in found}
        for name in [name for name, arm in self.arms.items() if is_auto(arm)]:
            self.arms[name] = overridden(self.arms[name], {"optim_wrapper": rates})

    @property
    def chooser(self) -> Config:
        """The arm whose ``choose`` is tried. The baseline may have one that the ensemble lacks."""
        return self.arms["ensemble" if self.arms["ensemble"].get("choose") else "baseline"]

    def folder(self, seed: int) -> str:
        return f"{f'tuned{self.tune}/' if self.tune else ''}seed{seed}"

    def config(self, name: str, seed: int, split: str, settings: dict[str, float]) -> Config:
        arm = overridden(self.arms[name], {"randomness": {"seed": seed}})
        arm.merge_from_dict(settings)
        return tested_on_validation(arm) if split == "val" else arm

    def final_config(self, name: str, seed: int) -> Config:
        return self.config(name, seed, self.split, self.tuning.get(name, {}).get("settings", {}))

    def trial(self, name: str, folder: str, config: Config) -> dict[str, Any]:
        metrics = self.runs.metrics(name, folder, config)
        files.drop_weights(self.runs.run.work_dir / name / folder)
        return metrics

    def try_out(self, name: str, folder: str, settings: dict[str, float]) -> dict[str, Any]:
        return self.trial(name, folder, self.config(name, 0, "val", settings))

    def settle(self) -> None:
        """Give each arm that leaves them open the settings that the baseline's trials choose."""
        run = replace(self.runs.run, config=self.chooser)
        if run.config.get("choose"):
            self.choice = choose.search_choices(run, partial(self.trial, choose.FOLDER))
        if self.choice.get("trials") and self.split == "val":
            warnings.warn(
                "`choose` read the images that score, which flatters its arms", stacklevel=1
            )
        chosen = self.choice.get("settings", {})
        self.arms = {name: choose.with_choices(arm, chosen) for name, arm in self.arms.items()}

    def train(self) -> dict[str, dict[str, Any]]:
        """Make every run, and return each arm's summary."""
        finals = [(name, seed) for seed in range(self.seeds) for name in self.arms]
        extras = [("baseline", seed) for seed in range(self.seeds, self.singles or 0)]
        trials = [(name, f"trial{n}") for name in self.arms for n in range(self.tune or 0)]
        trials += [(choose.FOLDER, f"trial{n}") for n in range(choose.count_trials(self.chooser))]
        runs = trials + [(name, self.folder(seed)) for name, seed in finals + extras]
        share = self.runs.announce(runs, self.arms)
        self.arms = {name: with_share(arm, share) for name, arm in self.arms.items()}
        shared = bool(self.arms["ensemble"].get("choose"))
        self.settle()
        for name, ranges in self.ranges.items():
            tried = Trials(self.metric, partial(self.try_out, name))
            self.tuning[name] = search(ranges, self.tune or 0, tried)
        results: dict[str, list[dict[str, Any]]] = {name: [] for name in self.arms}
        for name, seed in finals + extras:
            metrics = self.runs.metrics(name, self.folder(seed), self.final_config(name, seed))
            headline(metrics, self.metric)  # a wrong name shows after the first run
            choosing = self.choice.get("seconds", 0) * shared  # which `train` would spend too
            results[name].append(metrics | {"train_seconds": metrics["train_seconds"] + choosing})
        folders = [self.folder(seed) for seed in range(self.seeds)]
        return {
            name: _summary(runs[: self.seeds], self.metric)
            | {"runs": [f"{name}/{f}" for f in folders]}
            for name, runs in results.items()
        }

    def teachers(self, summaries: dict[str, dict[str, Any]]) -> dict[str, Any]:
        """Score each teacher. Their whole committee is then the ceiling."""
        config = self.final_config("ensemble", 0)
        if not has_committee(replace(self.runs.run, config=config)):
            return {"teachers": [], "ceiling": self.ceiling(summaries)}
        scored, keys = self.runs.teachers(config), ("name", "weight", "parameters", "flops")
        members = [
            {**{key: each[key] for key in keys}, "score": each.get(self.metric)}
            for each in scored["members"]
        ]
        if (score := (whole := scored["committee"] or {}).get(self.metric)) is None:
            return {"teachers": members, "ceiling": self.ceiling(summaries)}
        ours, single = (summaries[name]["mean"] for name in ("ensemble", "baseline"))
        ceiling = {"of": "teachers", "members": whole["members"], "scores": [score], "mean": score}
        ceiling |= {
            "flops": whole["flops"],
            "share_kept": share_kept(ours, single, score, self.metric),
        }
        return {"teachers": members, "ceiling": ceiling}

    def ceiling(self, summaries: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
        """Score a true ensemble: of each merged run's members, or else of the baseline's seeds."""
        plan = MergePlan.of(self.arms["ensemble"])
        if plan and self.singles is None:
            arm, notes = "ensemble", summaries["ensemble"]["runs"]
            names = [plan.member_folder(plan.rounds - 1, n) for n in range(plan.members)]
            groups = [[f"{run}/{files.STAGES}/{name}" for name in names] for run in notes]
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
            "flops": summaries[arm]["flops"] and metrics["members"] * summaries[arm]["flops"],
            "share_kept": share_kept(ours, single, statistics.fmean(scores), self.metric),
        }


def compare_runs(runs: Runs, *, seeds: int, split: str, tune: int | None = None) -> dict[str, Any]:
    """Return what ``comparison.json`` holds, from the runs that ``runs`` makes or recalls."""
    work = _Comparison(runs, seeds, split, tune)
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
            name: {**summaries[name], "gain": gains[name]}
            for name in runs.run.config.get("rivals") or ()
        },
        **work.teachers(summaries),
        "tuning": work.tuning,
        "choice": work.choice,
        "gain": gains["baseline"],
        "best_rival": best,
        "verdict": verdict(gains[best], metric, best),
    }


def compare(run: Run, *, seeds: int, split: str, tune: int | None = None) -> dict[str, Any]:
    """Train every arm with seeds 0, 1, ..., reusing the runs that the folder already holds.

    With ``tune``, each arm first gets that many trials on the validation split.
    """
    with files.locked(run.work_dir):
        files.refuse_foreign(run.work_dir / files.COMPARISON, run.work_dir / files.REPORT)
        comparison = compare_runs(Runs(run), seeds=seeds, split=split, tune=tune)
        if is_main_process():
            for arm in (
                comparison["ensemble"],
                comparison["baseline"],
                *comparison["rivals"].values(),
            ):
                if (model := run.work_dir / arm["runs"][0] / files.FINAL).exists():
                    arm["latency"] = latency_of(run.job, Checkpoint.read(model), run.device)
            write_json(run.work_dir / files.COMPARISON, comparison)
            write_report(run.job, comparison, run.work_dir)
    return comparison
