"""Training the members of a merge, each from the same start."""

from dataclasses import replace

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.stages.average import average
from ensemble_plugins.app.engine.stages.fit import train_model


def fit_members(run: Run, start: Checkpoint) -> Checkpoint:
    """Return the start, with the last round's models as its ``members``."""
    if not (plan := run.plan):
        return start
    for round in range(plan.rounds):
        start, seconds = average(run, start), 0.0  # of the round before, if there was one
        members: list[Checkpoint] = []
        for number in range(plan.members):
            config = plan.member_config(run.config, round, number)
            name = plan.member_folder(round, number)
            trained = train_model(run, name, config, run.job.branches.grow(start, config))
            members += run.job.branches.split(trained)
            seconds += trained.meta["train_seconds"]
        start = start.with_meta(train_seconds=start.meta["train_seconds"] + seconds)
        start = replace(start, members=tuple(members))
    return start
