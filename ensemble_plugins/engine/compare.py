"""Training a config beside its baseline, over several seeds."""

import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import barrier, is_main_process
from scipy import stats

from ensemble_plugins.core.checks import check_count
from ensemble_plugins.engine.config import overridden, use_validation_split, validates_on_test_data
from ensemble_plugins.engine.job import Job
from ensemble_plugins.engine.report import write_report
from ensemble_plugins.engine.run import train
from ensemble_plugins.engine.runner import FINAL
from ensemble_plugins.engine.tune import MAX_TRIALS, search, search_ranges
from ensemble_plugins.io.atomic import write_json

FORMAT_VERSION = 1


def paired_gain(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, Any]:
    """Return the mean difference over seeds, with its 95% Student interval if there is one."""
    differences = [a - b for a, b in zip(ours, theirs, strict=True)]
    mean, seeds = statistics.fmean(differences), len(differences)
    if seeds == 1:
        return {"mean": mean, "interval": None}
    half = float(stats.t.ppf(0.975, seeds - 1)) * statistics.stdev(differences) / seeds**0.5
    return {"mean": mean, "interval": [mean - half, mean + half]}


def verdict(gain: dict[str, Any], metric: str) -> str:
    size = f"{100 * gain['mean']:+.1f} points of {metric}"
    if gain["interval"] is None:
        return f"One seed cannot show a difference: the ensemble is at {size}."
    low, high = gain["interval"]
    evidence = f"{size} (95% interval {100 * low:+.1f} to {100 * high:+.1f})"
    if low <= 0 <= high:
        return f"No clear difference: the ensemble is at {evidence}."
    return f"The ensemble is {'better' if low > 0 else 'worse'} than its baseline: {evidence}."


def _summary(runs: list[dict[str, Any]], metric: str) -> dict[str, Any]:
    scores = [run[metric] for run in runs]
    return {
        "scores": scores,
        "mean": statistics.fmean(scores),
        "deviation": statistics.stdev(scores) if len(scores) > 1 else None,
        "train_seconds": [run["train_seconds"] for run in runs],
        "parameters": runs[0]["parameters"],
        "flops": runs[0]["flops"],
    }


def _arms(config: Config) -> dict[str, Config]:
    if not config.get("baseline"):
        raise ValueError(
            "the config has no `baseline`: add the overrides that make the stock model"
        )
    rivals = config.get("rivals") or {}
    if clashes := [n for n in rivals if n in ("baseline", "ensemble") or not n.isidentifier()]:
        raise ValueError(f"a rival cannot be called {clashes[0]!r}: rename it")
    baseline = overridden(config, config.baseline)
    arms = {"ensemble": overridden(config, {}), "baseline": baseline}
    return arms | {name: overridden(baseline, changes) for name, changes in rivals.items()}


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
    check_count("--seeds", seeds)
    arms, metric = _arms(config), config.get("metric", job.METRIC)

    def run(
        name: str, folder: str, seed: int, split: str, settings: dict[str, float]
    ) -> dict[str, Any]:
        arm = overridden(arms[name], {"randomness": {"seed": seed}})
        arm.merge_from_dict(settings)
        if split == "val":
            use_validation_split(arm)
        place, title = work_dir / name / folder, f"{name}/{folder}"
        metrics = train(
            job, arm, place, device=device, title=title, resume=True, overwrite=overwrite
        )
        if metric not in metrics:
            raise ValueError(f"no metric {metric!r}: set `metric` to one of {list(metrics)}")
        return metrics

    def try_out(name: str, number: int, settings: dict[str, float]) -> float:
        score = run(name, f"trial{number}", 0, "val", settings)[metric]
        barrier()
        if is_main_process():  # only the score is needed again
            (work_dir / name / f"trial{number}" / FINAL).unlink(missing_ok=True)
        return score

    tuning: dict[str, dict[str, Any]] = {}
    if tune is not None:
        check_count("--tune", tune, MAX_TRIALS)
        if split == "test" and validates_on_test_data(config):
            raise ValueError(
                "--tune would choose settings on the test set, which val_dataloader reads too: "
                "give it annotations of its own"
            )
        for name, ranges in search_ranges(arms).items():
            tuning[name] = search(ranges, tune, partial(try_out, name))

    folders = [f"{f'tuned{tune}/' if tune else ''}seed{seed}" for seed in range(seeds)]
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in arms}
    for seed, folder in enumerate(folders):
        for name in arms:
            settings = tuning[name]["settings"] if tuning else {}
            runs[name].append(run(name, folder, seed, split, settings))

    summaries = {
        name: {**_summary(results, metric), "runs": [f"{name}/{folder}" for folder in folders]}
        for name, results in runs.items()
    }
    ours = summaries["ensemble"]["scores"]
    gain = paired_gain(ours, summaries["baseline"]["scores"])
    comparison = {
        "format_version": FORMAT_VERSION,
        "metric": metric,
        "split": split,
        "seeds": list(range(seeds)),
        "baseline": summaries["baseline"],
        "ensemble": summaries["ensemble"],
        "rivals": {
            name: {**summaries[name], "gain": paired_gain(ours, summaries[name]["scores"])}
            for name in config.get("rivals") or ()
        },
        "tuning": tuning,
        "gain": gain,
        "verdict": verdict(gain, metric),
    }
    if is_main_process():
        write_json(work_dir / "comparison.json", comparison)
        write_report(job, comparison, work_dir)
    return comparison
