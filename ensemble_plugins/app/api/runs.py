"""``train``, ``test``, ``compare`` and ``suggest``. Each takes the arguments of its command."""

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
    latency: str | float | None = None,
    candidates: Sequence[str] | None = None,
    all_data: bool = False,
    seed: int | None = None,
    amp: bool = False,
    auto_scale_lr: bool = False,
    resume: bool | str | Path = False,
    overwrite: bool = False,
    device: str | None = None,
) -> Results:
    """Train and test a config, write ``final.pth`` in ``work_dir``, and return the metrics.

    Args:
        config: a shipped config's name, or a file.
        data: a folder per class, a table, or a detector's annotated folder.
        work_dir: where the results go, by default under ``work_dirs/``.
        cfg_options: a list of ``"key=value"``, or a dictionary of dotted keys.
        classes: ``"top"`` or ``"leaf"``: which of nested folders are the classes.
        columns: the headers of a table's path, label, split, group and camera.
        images: where a table's images lie, if not beside it.
        multi_label: whether an image may have several labels. By default the table shows that.
        model: the timm model to deploy, or a detector's backbone.
        teachers: timm names, checkpoints or exports, in place of the config's.
        unlabelled: a folder of further images, for the teachers to label.
        time: seconds, or text such as ``"30m"``. The schedule shrinks to end by then.
        latency: milliseconds, or text such as ``"5ms"``: the most that the model may take for one
            image. The configs named ``auto`` choose their backbone and size by it.
        candidates: for them, timm names in place of their list, each perhaps with sizes, as in
            ``"resnet18.a1_in1k:128,160"``.
        all_data: trains on every labelled image, and tests nothing.
        seed: by default the config's, or 0.
        amp: trains in mixed precision, whatever the config says.
        auto_scale_lr: scales the learning rate by all the ranks' batch.
        resume: continues the run in ``work_dir``, or that of the given ``last.pth``.
        overwrite: replaces the results in ``work_dir``.
        device: by default a GPU when there is one.
    """
    from ensemble_plugins.app.api.flags import (
        resumed_folder,
        with_latency,
        with_models,
        with_scaled_rate,
        with_time,
        within_latency,
    )
    from ensemble_plugins.app.api.preparation import new_run
    from ensemble_plugins.app.engine.config.editing import overridden
    from ensemble_plugins.app.engine.reports.run import write_run_report
    from ensemble_plugins.app.engine.timing import budget
    from ensemble_plugins.app.engine.train import train
    from ensemble_plugins.app.engine.workdir.files import FINAL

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
        run = replace(run, config=settings, resume=bool(resume))
        run = within_latency(with_latency(run, latency, candidates))
        metrics = train(budget.plan_training(run))
        write_run_report(run, metrics, run.work_dir / FINAL)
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
    from ensemble_plugins.app.api.preparation import following_training, new_run
    from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
    from ensemble_plugins.app.engine.reports.run import write_run_report
    from ensemble_plugins.app.engine.stages.evaluate import evaluate_checkpoint

    reading = classes, columns, images, multi_label
    with new_run(config, "_test", data, work_dir, cfg_options, reading, device, overwrite) as run:
        trained = Checkpoint.read(checkpoint)
        if model:
            run.job.set_model(run.config, model)
        run = replace(run, config=following_training(run.config, trained), title=trained.path.name)
        if out or show or show_dir or tta:
            if run.config.job != "detection":
                raise ValueError(
                    "--out, --show, --show-dir and --tta are for detectors: use `predict`"
                )
            from ensemble_plugins.app.jobs.detection.script_flags import set_test_flags

            dump, drawn = (Path(path) if path else None for path in (out, show_dir))
            set_test_flags(run.config, dump, show, drawn, wait_time, tta)
        write_run_report(run, metrics := evaluate_checkpoint(run, trained), trained.path)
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
    latency: str | float | None = None,
    candidates: Sequence[str] | None = None,
    seeds: int = 3,
    split: str = "test",
    tune: int | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> Results:
    """Train a config beside its baseline, write the report, and return ``comparison.json``.

    Args:
        config: a shipped config's name, or a file. The keywords up to ``candidates``, and the
            last two, are those of ``train``.
        seeds: how many runs each arm gets.
        split: ``"test"``, or ``"val"`` to leave the test images unread.
        tune: how many trials each arm first gets on the validation split.
    """
    from ensemble_plugins.app.api.flags import with_latency, with_models, with_time, within_latency
    from ensemble_plugins.app.api.preparation import new_run
    from ensemble_plugins.app.engine.compare.comparison import compare
    from ensemble_plugins.core.checks import check_choice

    check_choice("split", split, ("val", "test"))
    suffix = f"_compare_{split}"
    reading = classes, columns, images, multi_label
    with new_run(config, suffix, data, work_dir, cfg_options, reading, device, overwrite) as run:
        run = with_time(with_models(run, model, teachers, unlabelled), time)
        run = within_latency(with_latency(replace(run, resume=True), latency, candidates))
        if run.config.job == "detection":
            from ensemble_plugins.app.jobs.detection.fine_tuning import set_baseline

            set_baseline(run.config)
        return Results(compare(run, seeds=seeds, split=split, tune=tune), run.work_dir)


def suggest(
    config: str | Path = "classification/auto",
    *,
    data: str | Path,
    latency: str | float | None = None,
    candidates: Sequence[str] | None = None,
    work_dir: str | Path | None = None,
    cfg_options: Options = (),
    device: str | None = None,
    **reading: Any,
) -> Results:
    """Time the candidates, score those that fit on the training images, and train nothing.

    Args:
        config: ``classification/auto`` or ``retrieval/auto``. The keywords are those of ``train``.
        **reading: its ``classes``, ``columns``, ``images`` and ``multi_label``.
    """
    from ensemble_plugins.app.api.flags import with_latency, with_models
    from ensemble_plugins.app.api.preparation import new_run
    from ensemble_plugins.app.engine.backbones import rank_backbones
    from ensemble_plugins.app.engine.reports.candidates import draw_candidates

    flags = tuple(reading.pop(key, None) for key in ("classes", "columns", "images", "multi_label"))
    if reading:
        raise TypeError(f"suggest() takes no keyword {min(reading)!r}")
    with new_run(config, "_suggest", data, work_dir, cfg_options, flags, device, False) as run:
        found = rank_backbones(
            with_latency(with_models(run, None, None, None), latency, candidates)
        )
        draw_candidates(found, run.work_dir)
        return Results(found, run.work_dir)
