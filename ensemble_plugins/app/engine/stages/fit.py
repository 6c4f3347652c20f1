"""Training one model with mmengine's Runner."""

from collections.abc import Callable
from pathlib import Path

from mmengine import Config
from mmengine.dist import barrier
from mmengine.runner import Runner

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import overridden
from ensemble_plugins.app.engine.config.errors import config_errors
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.runner.building import build_trainer
from ensemble_plugins.app.engine.workdir import files


def train_model(
    run: Run,
    name: str | None,
    config: Config,
    start: Checkpoint | None = None,
    set_up: Callable[[Runner], None] = lambda runner: None,
) -> Checkpoint:
    """Return the model that ``config`` trains from ``start``, under ``stages/<name>`` if named.

    This is where a run resumes: a model that is finished is read, and not trained again.
    """
    folder = run.work_dir / files.STAGES / name if name else Path(run.work_dir)
    finished = (folder / files.FINAL).exists()
    barrier()
    if not finished:
        config = overridden(config, {"merge": None} if name else {})
        if start is not None:
            config.load_from = str(files.save(start, folder / files.START).path)
        runner = build_trainer(run, config, folder, f"{run.title} {name or ''}".strip())
        with config_errors():
            set_up(runner)
        runner.train()
    files.remove(folder / files.LAST, *[folder / files.START] * (start is not None))
    return Checkpoint.read(folder / files.FINAL)


def _check_later_stages(run: Run, runner: Runner) -> None:
    """Build what the later stages need, so that a bad setting shows before any training."""
    if run.splits and run.splits.test:
        runner.test_loop  # noqa: B018
        run.job.rehearse(runner)
    if not (plan := run.plan):
        return
    count = min(plan.members, len(plan.variations))
    configs = [plan.member_config(run.config, 0, number) for number in range(count)]
    for config in configs + [plan.student_config(run.config)] * plan.distils:
        if config.model != runner.cfg.model:
            runner.build_model(config.model)
        if config.train_dataloader != runner.cfg.train_dataloader:
            runner.build_dataloader(config.train_dataloader)
    if plan.distils:
        student, teacher = (runner.build_model(runner.cfg.model) for _ in range(2))
        run.job.teach(student, [teacher], **plan.teaching)


def fit(run: Run, _: None) -> Checkpoint:
    name, config = None, run.config
    if run.plan:
        name, config = "start", run.plan.start_config(run.job.branches.without(config))
    return train_model(run, name, config, set_up=lambda runner: _check_later_stages(run, runner))
