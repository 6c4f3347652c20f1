"""Showing how far a run is."""

from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import Runner

from ensemble_plugins.app.engine.runner.logs import is_log_step
from ensemble_plugins.app.engine.runner.runner import QuietRunner
from ensemble_plugins.io.progress import Progress


class ProgressHook(Hook):
    def __init__(self, title: str) -> None:
        self.title, self.note = title, ""
        self.shown: Progress | None = None

    def before_train(self, runner: Runner) -> None:
        self.shown = Progress(f"train {self.title}", runner.max_iters, runner.iter, trains=True)

    def after_train_iter(self, runner: QuietRunner, batch_idx: int, **kwargs: Any) -> None:
        if is_log_step(runner, batch_idx):
            self.note = f"loss {runner.message_hub.get_scalar('train/loss').mean(20):.3f}"
        if self.shown:
            self.shown.update(runner.iter + 1, self.note)

    def before_test_epoch(self, runner: Runner) -> None:
        self.shown = Progress(f"test {self.title}", len(runner.test_dataloader))

    def after_test_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        if self.shown:
            self.shown.update(batch_idx + 1)

    def after_run(self, runner: Runner) -> None:
        if self.shown:
            self.shown.close()
