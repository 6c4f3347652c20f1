"""A comparison as one self-contained page."""

import statistics
from pathlib import Path
from typing import Any

from ensemble_plugins.app.engine.job import Job
from ensemble_plugins.app.engine.reports.page import write_page

_HOW_TO_READ = (
    "± is the standard deviation over seeds. The interval pairs runs by seed: it covers the chance "
    "in training, not the choice of test images. Training includes an arm's trials, members and "
    "teachers. Parameters and FLOPs are those of the deployed model, for one image. The pictures "
    "show seed 0."
)


def _arms(comparison: dict[str, Any]) -> dict[str, Any]:
    first = {name: comparison[name] for name in ("ensemble", "baseline")}
    return first | comparison["rivals"]


def _costs(model: dict[str, Any]) -> list[str]:
    """Return the parameters, MFLOPs and milliseconds, where they are known."""
    parameters, flops = model.get("parameters"), model["flops"]
    return [
        "" if parameters is None else f"{parameters:,}",
        f"{flops / 1e6:,.1f}" if flops else "",
        f"{model['latency']['milliseconds']:g}" if model.get("latency") else "",
    ]


def latency_lines(comparison: dict[str, Any]) -> list[str]:
    timed = comparison["ensemble"].get("latency")
    return [f"ms is the time for one image: {timed['timed_as']}."] if timed else []


def table_rows(comparison: dict[str, Any]) -> list[list[str]]:
    """Return a header, then one row for each arm."""
    rows = [["", comparison["metric"], "each seed", "training", "parameters", "MFLOPs", "ms"]]
    for name, arm in _arms(comparison).items():
        spread = "" if arm["deviation"] is None else f" ± {arm['deviation']:.4f}"
        rows.append(
            [
                name,
                f"{arm['mean']:.4f}{spread}",
                " ".join(f"{score:.4f}" for score in arm["scores"]),
                f"{statistics.fmean(arm['train_seconds']):.0f} s",
                *_costs(arm),
            ]
        )
    for each in comparison.get("teachers", ()):
        score, weight = "" if each["score"] is None else f"{each['score']:.4f}", each["weight"]
        costs = _costs(each)
        rows.append([f"teacher: {each['name']} (weight {weight:.2f})", score, "", "", *costs])
    if ceiling := comparison.get("ceiling"):
        name = f"ceiling: {ceiling['members']} {ceiling['of']} together"
        scores = " ".join(f"{score:.4f}" for score in ceiling["scores"])
        rows.append([name, f"{ceiling['mean']:.4f}", scores, "", *_costs(ceiling)])
    return rows


def ceiling_lines(comparison: dict[str, Any]) -> list[str]:
    """Say how much of the true ensemble's gain was kept."""
    if not (ceiling := comparison.get("ceiling")):
        return []
    if (share := ceiling["share_kept"]) is None:
        return ["The true ensemble has no gain over the baseline here."]
    if share <= 0:
        return ["The ensemble keeps none of the true ensemble's gain over the baseline."]
    return [f"The ensemble keeps {share:.0%} of the true ensemble's gain over the baseline."]


def _class_rows(comparison: dict[str, Any]) -> list[list[str]]:
    """Return a header, then each class's score in each arm, the ensemble's weakest first."""
    arms = {name: arm.get("per_class", {}) for name, arm in _arms(comparison).items()}
    classes = sorted(arms["ensemble"], key=arms["ensemble"].get)
    cells = [
        [f"{arm[name]:.3f}" if name in arm else "" for arm in arms.values()] for name in classes
    ]
    rows = [[name, *row] for name, row in zip(classes, cells, strict=True)]
    return [["class", *arms], *rows] if rows else []


def tuning_lines(comparison: dict[str, Any]) -> list[str]:
    """Say what tuning chose for each arm, in the form that ``--cfg-options`` takes."""
    lines = []
    for name, tuning in comparison["tuning"].items():
        chosen = " ".join(f"{key}={value}" for key, value in tuning["settings"].items())
        lines.append(f"{name}, best of {len(tuning['trials'])}: {chosen or 'its own settings'}")
    if lines and comparison["split"] == "val":
        lines.append("These scores flatter every arm: its settings were chosen on the same images.")
    return lines


def write_report(job: Job, comparison: dict[str, Any], work_dir: Path) -> None:
    seeds, tuning = len(comparison["seeds"]), tuning_lines(comparison)
    heading = ["Settings chosen on the validation split:"] if tuning else []
    write_page(
        job,
        work_dir,
        {name: work_dir / arm["runs"][0] for name, arm in _arms(comparison).items()},
        subtitle=f"{comparison['split']} split, {seeds} seed{'s' * (seeds > 1)}",
        headline=comparison["verdict"],
        rows=table_rows(comparison),
        notes=[
            *latency_lines(comparison),
            *ceiling_lines(comparison),
            _HOW_TO_READ,
            *heading,
            *tuning,
        ],
        classes=_class_rows(comparison),
    )
