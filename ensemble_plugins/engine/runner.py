"""mmengine's Runner with quiet logs, progress, and checkpoints that are safe to open."""

import logging
import math
import time
import uuid
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner, set_random_seed

from ensemble_plugins import __version__
from ensemble_plugins.engine.checkpoint import FORMAT_VERSION, Checkpoint
from ensemble_plugins.io.atomic import staged
from ensemble_plugins.io.progress import Progress
from ensemble_plugins.io.weights import plain, without_history

LAST, FINAL = "last.pth", "final.pth"


class DivergedError(ValueError):
    """The training loss is no longer finite."""


class QuietRunner(Runner):
    """Keeps the full log in the work directory, and reads checkpoints without running code."""

    def build_logger(self, *args: Any, **kwargs: Any) -> logging.Logger:
        logger = super().build_logger(*args, **kwargs)
        for handler in logger.handlers:
            if not isinstance(handler, logging.FileHandler):
                handler.setLevel(logging.ERROR)
        return logger

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if not self._resume:  # load_from: a partial load, perhaps from a URL
            return super().load_checkpoint(filename, *args, **kwargs)
        checkpoint = Checkpoint.read(filename)
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint.content)
        checkpoint.load_into(self.model.module if self.distributed else self.model)
        self._has_loaded = True
        return checkpoint.content


class ResumableHook(Hook):
    """Writes ``last.pth`` and ``final.pth`` atomically, with only tensors and plain values."""

    priority = "LOWEST"

    def __init__(self, every_seconds: float) -> None:
        self.every_seconds = every_seconds
        self.started = self.saved = time.monotonic()

    @property
    def train_seconds(self) -> float:
        return time.monotonic() - self.started

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if runner._resume:
            self.started -= checkpoint["meta"]["train_seconds"]

    def before_train_epoch(self, runner: Runner) -> None:
        # Seeding each epoch makes a resumed run repeat an uninterrupted one, with no stored state.
        set_random_seed(hash((runner.seed, runner.epoch, runner.rank)) % 2**31)

    def after_train_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        if not hasattr(runner.train_loop, "run_epoch") and self._due():
            self._save(runner, LAST, by_epoch=False)

    def after_train_epoch(self, runner: Runner) -> None:
        if self._due():
            self._save(runner, LAST)

    def after_train(self, runner: Runner) -> None:
        meta = {"epoch": runner.epoch}
        self._save(runner, FINAL, save_optimizer=False, save_param_scheduler=False, meta=meta)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint["meta"].update(
            format_version=FORMAT_VERSION,
            ensemble_plugins_version=__version__,
            train_seconds=self.train_seconds,
        )
        checkpoint["message_hub"] = without_history(checkpoint["message_hub"])
        for key in checkpoint.keys() & {"meta", "optimizer", "param_schedulers"}:
            checkpoint[key] = plain(checkpoint[key])

    def _due(self) -> bool:
        return time.monotonic() - self.saved >= self.every_seconds

    def _save(self, runner: Runner, name: str, **options: Any) -> None:
        if is_main_process():
            with staged(Path(runner.work_dir, name)) as scratch:
                runner.save_checkpoint(str(scratch.parent), scratch.name, **options)
        self.saved = time.monotonic()


class ProgressHook(Hook):
    """Shows progress, and stops a run whose loss is no longer finite."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.shown: Progress | None = None
        self.bad_steps = 0

    def before_train(self, runner: Runner) -> None:
        self.shown = Progress(f"train {self.title}", runner.max_iters, runner.iter)

    def after_train_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        loss = runner.message_hub.get_scalar("train/loss")
        # Mixed precision skips a few overflowing steps by design.
        self.bad_steps = 0 if math.isfinite(loss.current()) else self.bad_steps + 1
        if self.bad_steps == 20:
            raise DivergedError(
                f"training diverged by step {runner.iter}: lower optim_wrapper.optimizer.lr"
            )
        if self.shown:
            self.shown.update(runner.iter + 1, f"loss {loss.mean(20):.3f}")

    def before_test_epoch(self, runner: Runner) -> None:
        self.shown = Progress(f"test {self.title}", len(runner.test_dataloader))

    def after_test_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        if self.shown:
            self.shown.update(batch_idx + 1)

    def after_run(self, runner: Runner) -> None:
        if self.shown:
            self.shown.close()


def build_runner(config: Config, title: str) -> Runner:
    # mmengine keeps loggers and message hubs by name, for the life of the process.
    config.experiment_name = uuid.uuid4().hex[:8]
    config.default_hooks = {"checkpoint": None, **config.get("default_hooks", {})}
    runner = QuietRunner.from_cfg(config)
    runner.register_hook(ResumableHook(config.get("checkpoint_seconds", 60)))
    if is_main_process():
        runner.register_hook(ProgressHook(title), "LOW")
    return runner
