"""mmengine's Runner with quiet logs, progress, and checkpoints that are safe to open."""

import logging
import time
import uuid
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.dist import get_rank, is_main_process
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner, set_random_seed
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ensemble_plugins import __version__
from ensemble_plugins.engine.checkpoint import FORMAT_VERSION, Checkpoint
from ensemble_plugins.engine.divergence import DivergedError as DivergedError
from ensemble_plugins.engine.divergence import DivergenceHook
from ensemble_plugins.engine.loading import opening_runner_checkpoints
from ensemble_plugins.engine.start import is_built_in, place_start
from ensemble_plugins.engine.validation import BEST_WEIGHTS, add_validation
from ensemble_plugins.io.atomic import staged
from ensemble_plugins.io.progress import Progress
from ensemble_plugins.io.weights import plain, without_history

LAST, FINAL = "last.pth", "final.pth"


def _seed_worker(worker: int, rank: int) -> None:
    # torch draws a worker's seed from the main stream, which differs from epoch to epoch.
    set_random_seed(hash((torch.initial_seed(), rank)) % 2**31)


class QuietRunner(Runner):
    """Keeps the full log in the work directory, and reads checkpoints without running code."""

    _has_loaded: bool

    @property
    def plain_model(self) -> nn.Module:
        return self.model.module if is_model_wrapper(self.model) else self.model

    def build_logger(self, *args: Any, **kwargs: Any) -> logging.Logger:
        logger = super().build_logger(*args, **kwargs)
        for handler in logger.handlers:
            if not isinstance(handler, logging.FileHandler):
                handler.setLevel(logging.ERROR)
        return logger

    @staticmethod
    def build_dataloader(dataloader: Any, *args: Any, **kwargs: Any) -> DataLoader:
        """Start and seed the workers anew for each epoch.

        mmengine gives them the same seed every time. A persistent worker would carry its stream
        over, which a resumed run cannot repeat, and would miss what a hook tells the data set.
        """
        if not isinstance(dataloader, dict):
            return dataloader
        loader = Runner.build_dataloader(
            {**dataloader, "persistent_workers": False}, *args, **kwargs
        )
        if "worker_init_fn" not in dataloader:
            loader.worker_init_fn = partial(_seed_worker, rank=get_rank())
        return loader

    def build_evaluator(self, evaluator: Any) -> Any:
        built = super().build_evaluator(evaluator)
        for metric in built.metrics:
            # The ranks' results would meet in the current directory, which machines may not share.
            if getattr(metric, "collect_device", None) == "cpu" and metric.collect_dir is None:
                metric.collect_dir = str(Path(self.log_dir, "gathering"))
        return built

    @cached_property
    def _start(self) -> tuple[nn.Module, dict[str, Tensor]] | None:
        source = self._load_from
        if self._resume or source is None or is_built_in(self.cfg, source):
            return None
        return place_start(self.plain_model, source)

    def build_train_loop(self, loop: Any) -> Any:
        self._start  # noqa: B018 - read now, so that a file that does not fit fails early
        return super().build_train_loop(loop)

    def _init_model_weights(self) -> None:
        with opening_runner_checkpoints():  # an `init_cfg` may name one
            super()._init_model_weights()

    def train(self) -> nn.Module:
        try:
            return super().train()
        except (AssertionError, RuntimeError) as error:
            if self.iter or isinstance(error, NotImplementedError):
                raise
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            raise ValueError(
                f"the model cannot take its first batch ({reason}): "
                "check that the size of the images and of the batch suit it"
            ) from error

    def load_or_resume(self) -> None:
        if self._resume or self._has_loaded:
            super().load_or_resume()
        elif self._start:
            (part, weights), self._start = self._start, None
            part.load_state_dict(weights, strict=False)
            whole = {"meta": {}, "state_dict": self.plain_model.state_dict()}
            self.call_hook("after_load_checkpoint", checkpoint=whole)
            self._has_loaded = part is self.plain_model  # or else a head is still to be started

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if not self._resume:
            with opening_runner_checkpoints():
                return super().load_checkpoint(filename, *args, **kwargs)
        checkpoint = Checkpoint.read(filename)
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint.content)
        checkpoint.load_into(self.plain_model)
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


class ProgressHook(Hook):
    """Shows progress."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.shown: Progress | None = None

    def before_train(self, runner: Runner) -> None:
        self.shown = Progress(f"train {self.title}", runner.max_iters, runner.iter)

    def after_train_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        loss = runner.message_hub.get_scalar("train/loss")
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
    validation = add_validation(config)
    runner = QuietRunner.from_cfg(config)
    if validation:
        runner.register_hook(validation)
    runner.register_hook(DivergenceHook())
    runner.register_hook(ResumableHook(config.get("checkpoint_seconds", 60)))
    if is_main_process():
        runner.register_hook(ProgressHook(title), "LOW")
    return runner
