"""Knowledge distillation of a merge's members into one student."""

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.errors import config_errors
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.stages.average import Candidates
from ensemble_plugins.app.engine.stages.fit import train_model


class _TeachHook(Hook):
    priority = "LOW"  # after the student has its weights

    def __init__(self, run: Run, merged: Checkpoint) -> None:
        self.run, self.merged = run, merged

    def before_train(self, runner: Runner) -> None:
        job, plan = self.run.job, self.run.plan
        assert plan
        teachers = [job.load_model(member).to(self.run.device) for member in self.merged.members]
        with config_errors():
            job.teach(runner.plain_model, teachers, **plan.teaching)


def distil(run: Run, merged: Checkpoint) -> Checkpoint:
    """Return a student that starts from ``merged``. A greedy merge keeps the better of the two."""
    if not (plan := run.plan) or not plan.distils:
        return merged
    config, hook = (
        plan.student_config(run.job.branches.without(run.config)),
        _TeachHook(run, merged),
    )
    student = train_model(run, "student", config, merged, lambda runner: runner.register_hook(hook))
    record = merged.meta["merge"]
    candidates = Candidates(run, record.get("validation"))
    candidates.models[record["result"]] = merged
    candidates.add("distilled", student)
    seconds = merged.meta["train_seconds"] + student.meta["train_seconds"]
    return candidates.best(merged.members, seconds)
