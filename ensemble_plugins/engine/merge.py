"""The ``merge`` command: the finishing stages of a run, on checkpoints that a user already has."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mmengine import Config, DefaultScope
from mmengine.registry import DATASETS

from ensemble_plugins.core.averaging import check_classes
from ensemble_plugins.core.checks import MAX_MEMBERS, check_choice
from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.engine.config.editing import overridden
from ensemble_plugins.engine.config.errors import config_errors
from ensemble_plugins.engine.data.splits import merging_splits
from ensemble_plugins.engine.job import Job, Loader
from ensemble_plugins.engine.pipeline import run_stages
from ensemble_plugins.engine.run import Run
from ensemble_plugins.engine.stages.average import why_no_average
from ensemble_plugins.engine.train import FINISHING

METHODS = ("auto", "average", "distil")


def members_of(job: Job, checkpoints: Sequence[Checkpoint]) -> tuple[Checkpoint, ...]:
    """Return the models in these checkpoints, if any method could merge them."""
    members = [branch for checkpoint in checkpoints for branch in job.split_branches(checkpoint)]
    if not 2 <= len(members) <= MAX_MEMBERS:
        raise ValueError(f"give from 2 to {MAX_MEMBERS} checkpoints, or one of a TreeNet")
    check_classes([m.classes for m in members], [str(m.path) for m in members])
    for member in members:
        job.load_model(member)  # refuses weights that are not what the file says they are
    return tuple(members)


def _warn_of_flattery(members: Sequence[Checkpoint], train: Loader) -> None:
    loaders = [member.config.get("train_dataloader", {}) for member in members]
    splits = {loader.get("dataset", {}).get("split") for loader in loaders} & {"trainval", "all"}
    if splits and "split" in (dataset := train["dataset"]):
        used, kept = (
            DATASETS.build({**dataset, "split": s}) for s in (min(splits), dataset["split"])
        )
        if len(used) > len(kept):
            warnings.warn(
                "these models may have trained on the validation images, which flatters their "
                "scores and blunts the choice between them: give data with a val split of its own",
                stacklevel=1,
            )


def _with_data(run: Run, members: Sequence[Checkpoint], method: str) -> Run:
    """Return a run that validates what it tries, and whose student is like the first member."""
    job, teaching = run.job, run.plan and run.plan.distil
    config = job.student_config(run.config, members[0])
    distils = method == "distil" or (method == "auto" and why_no_average(run, members))
    config["merge"] = {"method": "greedy", "distil": (teaching or {}) if distils else None}
    # A temperature that was given in training is already folded in.
    config.calibrate, config.validate = bool(config.get("calibrate")), None
    with config_errors():
        splits = merging_splits(job, config)
        config.train_dataloader = splits.train
        job.configure(config, None)
        job.configure(overridden(config, {}), members[0])  # refuses data of other classes
        with DefaultScope.overwrite_default_scope(config.get("default_scope", "mmengine")):
            _warn_of_flattery(members, splits.train)
    return replace(run, config=config, splits=replace(splits, train=config.train_dataloader))


def merge(
    run: Run, members: tuple[Checkpoint, ...], method: str, *, has_data: bool
) -> dict[str, Any]:
    """Write ``final.pth`` and ``metrics.json``. The run's config is read only if it has data."""
    check_choice("method", method, METHODS)
    if has_data:
        run = _with_data(run, members, method)
    elif method == "distil":
        raise ValueError("distillation needs images: pass --data DIR")
    else:
        run = replace(run, config=Config({"merge": {}}))
    return run_stages(run, FINISHING, Checkpoint(members[0].path, {}, members))
