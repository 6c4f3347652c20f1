"""Writing a run's checkpoints, so that it can be resumed exactly."""

import time
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner, set_random_seed

from ensemble_plugins import __version__
from ensemble_plugins.app.engine.checkpoints.checkpoint import FORMAT_VERSION
from ensemble_plugins.app.engine.runner.hooks.validation import BEST_WEIGHTS
from ensemble_plugins.app.engine.workdir.files import FINAL, LAST
from ensemble_plugins.io.atomic import staged
from ensemble_plugins.io.weights import plain, without_history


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
        runner.train_dataloader.set_epoch(runner.epoch)

    def before_train_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        if not hasattr(runner.train_loop, "run_epoch"):  # which may resume at any step
            set_random_seed(hash((runner.seed, runner.iter, runner.rank)) % 2**31)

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
        if isinstance(preprocessing := getattr(runner.plain_model, "preprocessing", None), dict):
            checkpoint["meta"]["preprocessing"] = preprocessing
        if "optimizer" not in checkpoint and BEST_WEIGHTS in checkpoint:  # final.pth
            checkpoint["state_dict"] = checkpoint.pop(BEST_WEIGHTS)
            checkpoint.pop("ema_state_dict", None)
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
