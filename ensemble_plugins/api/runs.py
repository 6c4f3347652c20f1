"""``train``, ``test`` and ``compare``. Each takes the arguments of its command."""

from collections.abc import Mapping, Sequence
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
    all_data: bool = False,
    seed: int | None = None,
    amp: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
) -> Results:
    """Train and test a config, write ``final.pth`` in ``work_dir``, and return the metrics.

    ``cfg_options`` is a list of ``"key=value"``, or a dictionary of dotted keys.
    """
    from ensemble_plugins.api.preparation import plan_training, prepared
    from ensemble_plugins.engine import run

    if resume and overwrite:
        raise ValueError("resume keeps the earlier run and overwrite replaces it: choose one")
    with prepared(config, "", data, work_dir, cfg_options, classes, device) as ready:
        job, settings, folder, device = ready
        settings.randomness = {"seed": 0, **settings.get("randomness", {})}
        if seed is not None:
            settings.randomness.seed = seed
        if all_data:
            settings.all_data = True
        plan_training(job, settings)
        options: dict[str, Any] = {"resume": resume, "overwrite": overwrite, "amp": amp}
        return Results(run.train(job, settings, folder, device=device, **options), folder)


def test(
    config: str | Path,
    checkpoint: str | Path,
    *,
    data: str | Path | None = None,
    work_dir: str | Path | None = None,
    cfg_options: Options = (),
    classes: str | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> Results:
    """Test a checkpoint, write ``metrics.json`` in ``work_dir``, and return the metrics."""
    from ensemble_plugins.api.preparation import follow_training, prepared
    from ensemble_plugins.engine import run
    from ensemble_plugins.engine.checkpoint import Checkpoint

    with prepared(config, "_test", data, work_dir, cfg_options, classes, device) as ready:
        job, settings, folder, device = ready
        trained = Checkpoint.read(checkpoint)
        follow_training(settings, trained)
        metrics = run.run_test(job, settings, trained, folder, device=device, overwrite=overwrite)
        return Results(metrics, folder)


def compare(
    config: str | Path,
    *,
    data: str | Path | None = None,
    work_dir: str | Path | None = None,
    cfg_options: Options = (),
    classes: str | None = None,
    seeds: int = 3,
    split: str = "test",
    tune: int | None = None,
    overwrite: bool = False,
    device: str | None = None,
) -> Results:
    """Train a config beside its baseline, write the report, and return ``comparison.json``."""
    from ensemble_plugins.api.preparation import plan_training, prepared
    from ensemble_plugins.core.checks import check_choice
    from ensemble_plugins.engine import compare as comparing

    check_choice("split", split, ("val", "test"))
    suffix = f"_compare_{split}"
    with prepared(config, suffix, data, work_dir, cfg_options, classes, device) as ready:
        job, settings, folder, device = ready
        plan_training(job, settings)
        options: dict[str, Any] = {"seeds": seeds, "split": split, "overwrite": overwrite}
        comparison = comparing.compare(job, settings, folder, device=device, tune=tune, **options)
        return Results(comparison, folder)
