"""The ``merge`` command: the finishing stages of a run, on checkpoints that a user already has."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mmengine import Config

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import overridden
from ensemble_plugins.app.engine.config.epochs import with_epochs
from ensemble_plugins.app.engine.config.errors import config_errors
from ensemble_plugins.app.engine.config.stored import with_config
from ensemble_plugins.app.engine.data import trained_on
from ensemble_plugins.app.engine.data.contents import Contents
from ensemble_plugins.app.engine.data.leaks import AlreadySeenError, remove_leaks, unseen
from ensemble_plugins.app.engine.data.selection import in_scope
from ensemble_plugins.app.engine.data.splits import Splits, TooFewImagesError, merging_splits
from ensemble_plugins.app.engine.job import Job
from ensemble_plugins.app.engine.learning_rate import with_learning_rate
from ensemble_plugins.app.engine.pipeline import run_stages
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.stages.average import why_no_average
from ensemble_plugins.app.engine.train import FINISHING
from ensemble_plugins.core.averaging import check_classes
from ensemble_plugins.core.checks import MAX_MEMBERS, check_choice
from ensemble_plugins.io.progress import say

METHODS = ("auto", "average", "distil")
CLASS_SOURCE, THE_DATA = "class_source", "the classes of --data"
"""In the ``meta`` of a member that came without names, what it is known to have trained on."""
_LEAST_UNSEEN = 0.5  # of the validation images, or else too few are left to choose on


def check_member_count(count: int, least: int = 2) -> None:
    if not least <= count <= MAX_MEMBERS:
        raise ValueError(f"give from 2 to {MAX_MEMBERS} checkpoints, or one of a TreeNet")


def _refuse_other_sources(members: Sequence[Checkpoint]) -> None:
    sources = {m.meta[CLASS_SOURCE]: m.path for m in members if CLASS_SOURCE in m.meta}
    if len(sources) < 2:
        return
    (ours, first), (theirs, second), *_ = sorted(sources.items(), key=lambda i: i[0] == THE_DATA)
    if THE_DATA in sources:
        raise ValueError(
            f"{first} is no better than chance on the data, so it may have other classes: "
            "leave it out, or pass its classes as --labels FILE"
        )
    raise ValueError(
        f"{first} was trained on {ours[:200]}, and {second} on {theirs[:200]}. If their classes "
        "are the same, pass --data or --labels"
    )


def members_of(job: Job, checkpoints: Sequence[Checkpoint]) -> tuple[Checkpoint, ...]:
    """Return the models in these checkpoints, if any method could merge them."""
    members = [branch for checkpoint in checkpoints for branch in job.branches.split(checkpoint)]
    check_member_count(len(members))
    _refuse_other_sources(members)
    check_classes([m.classes for m in members], [str(m.path) for m in members])
    if len(kinds := {member.multi_label: member.path for member in members}) > 1:
        raise ValueError(
            f"{kinds[True]} is multi-label and {kinds[False]} is not: merge them apart"
        )
    for member in members:
        job.load_model(member)  # refuses weights that are not what the file says they are
    for member in members:
        member.meta.pop(CLASS_SOURCE, None)
    return tuple(members)


def with_student_options(members: Sequence[Checkpoint], recipe: Config) -> tuple[Checkpoint, ...]:
    """Give the first member, whose model the student has, the changes of ``--cfg-options``."""
    first, *others = members
    if recipe.model.get("name") != first.config["model"].get("name"):
        raise ValueError(
            f"the result has the architecture of {first.path}, which --cfg-options cannot change: "
            "put a checkpoint of the one that you want first"
        )
    if recipe.model != first.config["model"]:
        first = with_config(first, Config(first.config | {"model": recipe.model}), first.state_dict)
    return first, *others


def _unseen_splits(job: Job, config: Config, members: Sequence[Checkpoint]) -> Splits:
    """Return splits that score only images on which no merged model trained. Either may be missing.

    A member that does not say what it trained on may have seen all but the user's own splits.
    """
    records = [trained_on.trained_on(member, config) for member in members]
    seen, is_known = trained_on.union_of(records), all(rows is not None for rows in records)
    (choosing, plain), given = merging_splits(job, config), job.given_parts(config)
    assert choosing.validation
    assert plain.test
    if is_known or "val" in given:
        with suppress(AlreadySeenError, TooFewImagesError):
            part = unseen(config, choosing.validation, seen, "a member", _LEAST_UNSEEN)
            return Splits(choosing.train, part, part, seen)
    line = "The members may have trained on the validation images, so none is chosen or left out"
    if is_known or len(given) > 1:
        with suppress(AlreadySeenError):
            part = unseen(config, plain.test, seen, "a member")
            say(f"{line}. The result is scored on the test images")
            return Splits(plain.train, None, part, seen)
    say(f"{line}, and the result has no score. To have one, give data with a val split")
    with in_scope(config):
        seen = trained_on.union_of([seen, Contents(plain.test.loader).signatures])
    return Splits(plain.train, None, None, seen)


def _with_data(run: Run, members: Sequence[Checkpoint], method: str) -> Run:
    """Return a run that validates what it tries, and whose student is like the first member."""
    job, teaching = run.job, run.plan and run.plan.distil
    config = job.student_config(run.config, members[0])
    distils = method == "distil" or (method == "auto" and why_no_average(run, members))
    with config_errors():
        trained_on.read_as_trained(config, members[0])
        job.configure(overridden(config, {}), members[0])  # refuses data of other classes
        splits = remove_leaks(job, config, _unseen_splits(job, config, members))
        config.train_dataloader = splits.train
        job.configure(config, None)
        config = with_epochs(config)
    choice = "greedy" if splits.validation else "average"
    config["merge"] = {"method": choice, "distil": (teaching or {}) if distils else None}
    # A temperature that was given in training is already folded in.
    config.calibrate, config.validate = bool(config.get("calibrate") and splits.validation), None
    run = replace(run, config=config, splits=replace(splits, train=config.train_dataloader))
    return with_learning_rate(run, members[0]) if distils else run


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
        run, record = replace(run, config=Config({"merge": {}})), trained_on.merged_meta(members)
        members = tuple(member.with_meta(**record) for member in members)
    return run_stages(run, FINISHING, Checkpoint(members[0].path, {}, members))
