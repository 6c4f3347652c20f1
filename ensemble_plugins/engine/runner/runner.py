"""mmengine's Runner with quiet logs, and checkpoints that are safe to open."""

import logging
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import get_rank
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner, set_random_seed
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.engine.checkpoints.load_from import is_built_in, place_start
from ensemble_plugins.engine.checkpoints.mmengine_loader import opening_runner_checkpoints


def _seed_worker(worker: int, rank: int) -> None:
    # torch draws a worker's seed from the main stream, which differs from epoch to epoch.
    set_random_seed(hash((torch.initial_seed(), rank)) % 2**31)


def gather_in(folder: Path, evaluator: Any) -> Any:
    """The ranks' results would meet in the current directory, which machines may not share."""
    for metric in evaluator.metrics:
        if getattr(metric, "collect_device", None) == "cpu" and metric.collect_dir is None:
            metric.collect_dir = str(folder / "gathering")
    return evaluator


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
        return gather_in(Path(self.log_dir), super().build_evaluator(evaluator))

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
