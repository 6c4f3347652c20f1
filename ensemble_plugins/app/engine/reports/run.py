"""The report of one ``train`` or ``test``."""

from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.deploy.latency import latency_of
from ensemble_plugins.app.engine.reports.page import write_page
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.workdir import files


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"


def write_run_report(run: Run, metrics: dict[str, Any], model: Path) -> None:
    if not is_main_process():
        return
    timed = latency_of(run.job, Checkpoint.read(model), run.device)
    notes = (
        [f"One image takes {timed['milliseconds']:g} ms ({timed['timed_as']})."] if timed else []
    )
    numbers = {key: value for key, value in metrics.items() if type(value) in (int, float)}
    scores = sorted((metrics.get("per_class") or {}).items(), key=lambda item: item[1] or 0)
    classes = [[name, "" if score is None else f"{score:.3f}"] for name, score in scores]
    findings = run.job.findings(files.read_details(run.work_dir) or {})
    score = numbers.get(run.metric)
    write_page(
        run.job,
        run.work_dir,
        {"model": run.work_dir},
        findings.mistakes,
        subtitle=run.config.job,
        headline="No image was tested" if score is None else f"{run.metric}: {score:.4f}",
        rows=[["measure", "value"], *([key, _number(value)] for key, value in numbers.items())],
        notes=notes + ([metrics["warning"]] if "warning" in metrics else []),
        classes=findings.classes or (classes and [["class", "score"], *classes]),
    )
