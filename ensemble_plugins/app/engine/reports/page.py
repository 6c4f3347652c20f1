"""One self-contained page, with no links or scripts."""

import base64
import io
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from ensemble_plugins.app.engine.job import Job
from ensemble_plugins.app.engine.workdir import files
from ensemble_plugins.io.atomic import write_text
from ensemble_plugins.io.images import read_for_display
from ensemble_plugins.io.plots import PICTURES, new_plot

_THUMBNAIL = 144, 144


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


def _thumbnail(path: str) -> str:
    """An image may have gone since the run, which is reported again when it is resumed."""
    if not Path(path).is_file():
        return ""
    (image := read_for_display(Path(path))).thumbnail(_THUMBNAIL)
    image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return base64.b64encode(buffer.getvalue()).decode()


def write_page(
    job: Job,
    work_dir: Path,
    runs: dict[str, Path],
    mistakes: Sequence[tuple[str, str]] = (),
    **texts: Any,
) -> None:
    """Write ``report.html``, with the curves and pictures of the named ``runs``.

    ``mistakes`` pairs an image's path with its caption. ``texts`` fill the rest of page.html.
    """
    details = {name: files.read_details(run) for name, run in runs.items()}
    with matplotlib.rc_context({"text.parse_math": False}):  # class names stay text
        figures = job.pictures(details) if all(details.values()) else {}
        figures |= _loss_curves(runs)
        pictures = {title: _png(figure) for title, figure in figures.items()}
    name, first = next(iter(runs.items()))
    for path in sorted((first / PICTURES).glob("*.png")):
        pictures[f"{path.stem.replace('_', ' ').capitalize()}, {name}"] = path.read_bytes()
    pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = pages.get_template("page.html").render(
        title=work_dir.resolve().name,
        pictures={title: base64.b64encode(png).decode() for title, png in pictures.items()},
        thumbnails=[(_thumbnail(path), caption, path) for path, caption in mistakes],
        **texts,
    )
    write_text(work_dir / files.REPORT, page)
