"""``train``, ``test`` and ``compare``. Each takes the arguments of its command."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

Options = Sequence[str] | Mapping[str, Any]


class Results(dict[str, Any]):
    """What a run wrote as JSON, with ``work_dir``, the folder that holds its files."""

    def __init__(self, values: dict[str, Any], work_dir: Path) -> None:
        super().__init__(values)
        self.work_dir = work_dir


def train(
    config: str | Path,
    *,
    data: str | Path | None = None,
    work_dir: str | Path | None = None,
    cfg_options: Options = (),
    classes: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    images: str | Path | None = None,
    multi_label: bool | None = None,
    model: str | None = None,
    teachers: Sequence[str | Path] | None = None,
    unlabelled: str | Path | None = None,
    time: str | float | None = None,
    all_data: bool = False,
    seed: int | None = None,
    amp: bool = False,
    auto_scale_lr: bool = False,
    resume: bool | str | Path = False,
    overwrite: bool = False,
    device: str | None = None,
) -> Results:
    """Train and test a config, write ``final.pth`` in ``work_dir``, and return the metrics.

    ``cfg_options`` is a list of ``"key=value"``, or a dictionary of dotted keys.
    """
    from ensemble_plugins.api.flags import resumed_folder, with_models, with_scaled_rate, with_time
    from ensemble_plugins.api.preparation import new_run
    from ensemble_plugins.engine.config.editing import overridden
    from ensemble_plugins.engine.reports.run import write_run_report
    from ensemble_plugins.engine.timing import budget
    from ensemble_plugins.engine.train import train

    if resume and overwrite:
        raise ValueError("resume keeps the earlier run and overwrite replaces it: choose one")
    if isinstance(resume, str | Path) and resume != "auto":
        work_dir = resumed_folder(Path(resume), work_dir)
    reading = classes, columns, images, multi_label
    with new_run(config, "", data, work_dir, cfg_options, reading, device, overwrite) as run:
        run = with_time(with_models(run, model, teachers, unlabelled), time)
        run = with_scaled_rate(run) if auto_scale_lr else run
        seed = run.config.get("randomness", {}).get("seed", 0) if seed is None else seed
        flags = {name: True for name, given in (("all_data", all_data), ("amp", amp)) if given}
        settings = overridden(run.config, {"randomness": {"seed": seed}, **flags})
        metrics = train(budget.plan_training(replace(run, config=settings, resume=bool(resume))))
        write_run_report(run, metrics)
        return Results(metrics, run.work_dir)


def test(
    config: str | Path,
    checkpoint: str | Path,
    *,
    data: str | Path | None = None,
    work_dir: str | Path | None = None,
    cfg_options: Options = (),
    classes: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    images: str | Path | None = None,
    multi_label: bool | None = None,
    model: str | None = None,
    out: str | Path | None = None,
    show: bool = False,
    show_dir: str | Path | None = None,
    wait_time: float = 2,
    tta: bool = False,
    overwrite: bool = False,
    device: str | None = None,
) -> Results:
    """Test a checkpoint, write ``metrics.json`` in ``work_dir``, and return the metrics."""
    from ensemble_plugins.api.preparation import following_training, new_run
    from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
    from ensemble_plugins.engine.reports.run import write_run_report
    from ensemble_plugins.engine.stages.evaluate import evaluate_checkpoint

    reading = classes, columns, images, multi_label
    with new_run(config, "_test", data, work_dir, cfg_options, reading, device, overwrite) as run:
        trained = Checkpoint.read(checkpoint)
        if model:
            run.job.set_model(run.config, model)
        run = replace(run, config=following_training(run.config, trained), title=trained.path.name)
        if out or show or show_dir or tta:
            dump, drawn = (Path(path) if path else None for path in (out, show_dir))
            run.job.set_test_flags(run.config, dump, show, drawn, wait_time, tta)
        write_run_report(run, metrics := evaluate_checkpoint(run, trained))
        return Results(metrics, run.work_dir)


def compare(
    config: str | Path,
    *,
    data: str | Path | None = None,
    work_dir: str | Path | None = None,
    cfg_options: Options = (),
    classes: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    images: str | Path | None = None,
    multi_label: bool | None = None,
    model: str | None = None,
    teachers: Sequence[str | Path] | None = None,
    unlabelled: str | Path | None = None,
    time: str | float | None = None,
    seeds: int = 3,
    split: str = "test",
    tune: int | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> Results:
    """Train a config beside its baseline, write the report, and return ``comparison.json``."""
    from ensemble_plugins.api.flags import with_models, with_time
    from ensemble_plugins.api.preparation import new_run
    from ensemble_plugins.core.checks import check_choice
    from ensemble_plugins.engine.compare.comparison import compare

    check_choice("split", split, ("val", "test"))
    suffix = f"_compare_{split}"
    reading = classes, columns, images, multi_label
    with new_run(config, suffix, data, work_dir, cfg_options, reading, device, overwrite) as run:
        run = with_time(with_models(run, model, teachers, unlabelled), time)
        return Results(compare(run, seeds=seeds, split=split, tune=tune), run.work_dir)
