"""The flags that name a run's models, its time, its rate and what it resumes."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytimeparse2

from ensemble_plugins.app.engine.config.editing import overridden
from ensemble_plugins.app.engine.config.errors import config_errors
from ensemble_plugins.app.engine.data.listing import follow_labels, has_unlabelled_rows
from ensemble_plugins.app.engine.data.selection import in_scope, read_alike
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.runner.hooks.teaching import teaching_settings
from ensemble_plugins.app.engine.workdir import files


def with_models(
    run: Run,
    model: str | None,
    teachers: Sequence[str | Path] | None,
    unlabelled: str | Path | None,
) -> Run:
    """Apply ``--model``, ``--teacher`` and ``--unlabelled``, and see what the labels decide."""
    config = overridden(run.config, {})
    if model is not None:
        run.job.set_model(config, model)
    if (teachers := config.get("teachers") if teachers is None else teachers) is not None:
        given = [teachers] if isinstance(teachers, str | Path) else teachers
        config.teachers = [str(each) if isinstance(each, Path) else each for each in given]
    if unlabelled := unlabelled or config.get("unlabelled"):
        if not Path(unlabelled).exists():
            raise FileNotFoundError(f"no images at {unlabelled}: check --unlabelled")
        config.unlabelled = str(Path(unlabelled).resolve())
    with config_errors(), in_scope(config):
        read_alike(config)
        follow_labels(config)
        spare = teaching_settings(config)["for_unlabelled"]
        if spare and "teachers" not in config and (unlabelled or has_unlabelled_rows(config)):
            config.teachers = list(spare)
    return replace(run, config=config)


def with_time(run: Run, time: str | float | None) -> Run:
    """Apply ``--time``, which is text such as ``1h30m``, or in Python a number of seconds."""
    if time is None:
        return run
    seconds: Any = time
    if isinstance(time, str):  # a bare number could be minutes as well as seconds
        seconds = pytimeparse2.parse(time) if re.search("[a-z]", time, re.IGNORECASE) else None
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ValueError(f"--time takes a length with its unit, as in 30m or 1h30m, got {time!r}")
    return replace(run, config=overridden(run.config, {"max_seconds": seconds}))


def with_latency(run: Run, latency: str | float | None, candidates: Sequence[str] | None) -> Run:
    """Apply ``--latency`` and ``--candidate``."""
    config = overridden(run.config, {} if latency is None else {"max_latency": latency})
    if candidates:
        if config.model.get("name") != "auto":
            raise ValueError("--candidate is for a config named auto, and without --model")
        config.candidates = []
    for text in [candidates] if isinstance(candidates, str) else candidates or ():
        if not (found := re.fullmatch(r"([\w.-]+)(?::(\d+(?:,\d+)*))?", text.strip())):
            raise ValueError(f"--candidate takes a timm name, or NAME:128,160, got {text!r}")
        sizes = {"sizes": [*map(int, found[2].split(","))]} if found[2] else {}
        config.candidates.append({"name": found[1], **sizes})
    return replace(run, config=config)


def within_latency(run: Run) -> Run:
    """Settle what an ``auto`` config leaves open, and hold the model to any ``max_latency``."""
    if run.config.job == "detection":
        if run.config.get("max_latency") is not None:
            raise ValueError("--latency is only for classifiers and embeddings")
        return run
    from ensemble_plugins.app.engine.backbones import with_backbone  # which imports timm

    return with_backbone(run)


def with_scaled_rate(run: Run) -> Run:
    """Apply ``--auto-scale-lr``. Unless the config says otherwise, its rate suits one rank."""
    scaling = {"base_batch_size": run.config.train_dataloader.get("batch_size", 1)}
    scaling |= {**(run.config.get("auto_scale_lr") or {}), "enable": True}
    return replace(run, config=overridden(run.config, {"auto_scale_lr": scaling}))


def resumed_folder(checkpoint: Path, work_dir: str | Path | None) -> Path:
    """Return the folder of the run that ``--resume CHECKPOINT`` names."""
    folder = Path(work_dir or checkpoint.parent)
    if not (checkpoint.is_file() and checkpoint.resolve() == (folder / files.LAST).resolve()):
        raise ValueError(
            f"--resume takes the {files.LAST} in a stopped run's work folder, got {checkpoint}: "
            "to start from other weights, pass --cfg-options load_from=FILE"
        )
    return folder
