"""A comparison as one self-contained page."""

import base64
import io
import json
import statistics
import warnings
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from ensemble_plugins.engine.deploy.pictures import new_plot
from ensemble_plugins.engine.job import Job
from ensemble_plugins.engine.workdir import files
from ensemble_plugins.io.atomic import write_text


def _arms(comparison: dict[str, Any]) -> dict[str, Any]:
    first = {name: comparison[name] for name in ("ensemble", "baseline")}
    return first | comparison["rivals"]


def table_rows(comparison: dict[str, Any]) -> list[list[str]]:
    """Return a header, then one row for each arm."""
    rows = [["", comparison["metric"], "each seed", "training", "parameters", "MFLOPs"]]
    for name, arm in _arms(comparison).items():
        spread = "" if arm["deviation"] is None else f" ± {arm['deviation']:.4f}"
        rows.append(
            [
                name,
                f"{arm['mean']:.4f}{spread}",
                " ".join(f"{score:.4f}" for score in arm["scores"]),
                f"{statistics.fmean(arm['train_seconds']):.0f} s",
                f"{arm['parameters']:,}",
                f"{arm['flops'] / 1e6:,.1f}",
            ]
        )
    for each in comparison.get("teachers", ()):
        score, weight = "" if each["score"] is None else f"{each['score']:.4f}", each["weight"]
        costs = f"{each['parameters']:,}", f"{each['flops'] / 1e6:,.1f}"
        rows.append([f"teacher: {each['name']} (weight {weight:.2f})", score, "", "", *costs])
    if ceiling := comparison.get("ceiling"):
        name = f"ceiling: {ceiling['members']} {ceiling['of']} together"
        scores = " ".join(f"{score:.4f}" for score in ceiling["scores"])
        rows.append(
            [name, f"{ceiling['mean']:.4f}", scores, "", "", f"{ceiling['flops'] / 1e6:,.1f}"]
        )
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


def _losses(run: Path) -> dict[int, float]:
    losses: dict[int, float] = {}
    for log in (folder / "vis_data/scalars.json" for folder in files.log_folders(run)):
        # A killed run can leave half a line at the end.
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        losses |= {row["step"]: row["loss"] for row in map(json.loads, lines) if "loss" in row}
    return losses


def _loss_curves(runs: dict[str, Path]) -> dict[str, Figure]:
    figure, axes = new_plot("step", "training loss (each arm's own objective)")
    for name, run in runs.items():
        stages = [path for path in run.glob(f"{files.STAGES}/*") if files.log_folders(path)]
        losses: dict[int, float] = {}
        for stage in [run, *sorted(stages, key=lambda path: files.log_folders(path)[0].name)]:
            before = max(losses, default=0)  # a merge's runs stand one after the other
            losses |= {before + step: loss for step, loss in _losses(stage).items()}
        if losses:  # a config may log to other back ends alone
            axes.plot(list(losses), list(losses.values()), label=name)
    if not axes.lines:
        return {}
    axes.legend()
    return {"Training": figure}


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # glyphs that the font lacks
        figure.savefig(buffer, format="png", dpi=130)
    return buffer.getvalue()


def write_report(job: Job, comparison: dict[str, Any], work_dir: Path) -> None:
    runs = {name: work_dir / arm["runs"][0] for name, arm in _arms(comparison).items()}
    details = {name: files.read_json(run / files.DETAILS) for name, run in runs.items()}
    with matplotlib.rc_context({"text.parse_math": False}):  # class names stay text
        figures = _loss_curves(runs)
        figures |= job.pictures(details) if all(details.values()) else {}
        pictures = {title: _png(figure) for title, figure in figures.items()}
    for path in sorted((runs["ensemble"] / files.PICTURES).glob("*.png")):
        pictures[f"{path.stem.replace('_', ' ').capitalize()}, ensemble"] = path.read_bytes()
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = pages.get_template("report.html").render(
        title=work_dir.resolve().name,
        comparison=comparison,
        rows=table_rows(comparison),
        ceiling=ceiling_lines(comparison),
        classes=_class_rows(comparison),
        tuning=tuning_lines(comparison),
        pictures={title: base64.b64encode(png).decode() for title, png in pictures.items()},
    )
    write_text(work_dir / "report.html", page)
