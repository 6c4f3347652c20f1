"""mmengine's Runner with quiet logs, and checkpoints that are safe to open."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from mmengine.device import get_device
from mmengine.logging import MessageHub
from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.checkpoints.load_from import (
    downloading_by_address,
    is_built_in,
    place_start,
)
from ensemble_plugins.app.engine.config.errors import refuse_if_out_of_memory
from ensemble_plugins.app.engine.runner.loaders import build_loader
from ensemble_plugins.app.engine.runner.logs import PatientHub, log_norm_patiently
from ensemble_plugins.app.engine.runner.precision import fast_kernels, sound_convolutions
from ensemble_plugins.io.downloads import explaining_download
from ensemble_plugins.io.weights import loading_no_code
from ensemble_plugins.mmengine_patches import find_loader

find_loader.provide()


def _join_groups(optimizer: torch.optim.Optimizer) -> None:
    """Join the groups that have equal settings. A fused step takes one call for each group.

    With ``paramwise_cfg``, mmengine makes a group of every parameter.
    """
    groups: dict[str, dict[str, Any]] = {}
    for group in optimizer.param_groups:
        settings = repr(sorted((key, value) for key, value in group.items() if key != "params"))
        groups.setdefault(settings, {**group, "params": []})["params"] += group["params"]
    optimizer.param_groups[:] = groups.values()


def gather_in(folder: Path, evaluator: Any) -> Any:
    """The ranks' results would meet in the current directory, which machines may not share."""
    for metric in evaluator.metrics:
        if getattr(metric, "collect_device", None) == "cpu" and metric.collect_dir is None:
            metric.collect_dir = str(folder / "gathering")
    return evaluator


class QuietRunner(Runner):
    """Keeps the full log in the work directory, and reads checkpoints without running code."""

    _has_loaded: bool
    _train_dataloader: Any
    model_keywords: ClassVar[dict[str, Any]] = {}
    """Arguments of the model that no config can hold."""

    @property
    def plain_model(self) -> nn.Module:
        return self.model.module if is_model_wrapper(self.model) else self.model

    def build_logger(self, *args: Any, **kwargs: Any) -> logging.Logger:
        logger = super().build_logger(*args, **kwargs)
        for handler in logger.handlers:
            if not isinstance(handler, logging.FileHandler):
                handler.setLevel(logging.ERROR)
        return logger

    def dump_config(self) -> None:
        if not self.cfg.get("only_tests"):  # or it would replace the config that trained
            super().dump_config()

    def build_message_hub(self, message_hub: Any = None) -> MessageHub:
        # The newest of MessageHub's instances is the one that optimisers and models write to.
        MessageHub._instance_dict.pop(self._experiment_name, None)
        hub = MessageHub._instance_dict[self._experiment_name] = PatientHub(self._experiment_name)
        return hub

    @staticmethod
    def build_dataloader(
        dataloader: Any, seed: int | None = None, diff_rank_seed: bool = False
    ) -> DataLoader:
        if not isinstance(dataloader, dict):
            return dataloader
        return build_loader(dataloader, seed, diff_rank_seed)

    @cached_property
    def _resumed(self) -> Checkpoint:
        return Checkpoint.read(self._load_from)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        wrapper = super().build_optim_wrapper(optim_wrapper)
        if wrapper is optim_wrapper or isinstance(wrapper, OptimWrapperDict):
            return wrapper
        stored = self._resumed.content.get("optimizer", {}) if self._resume else {}
        # A resumed run keeps the groups that its stored state is laid out in.
        if len(stored.get("param_groups", ())) != len(wrapper.optimizer.param_groups):
            _join_groups(wrapper.optimizer)
        if isinstance(wrapper, OptimWrapper) and wrapper.clip_grad_kwargs:
            log_norm_patiently(wrapper)
        return wrapper

    def build_model(self, model: Any) -> nn.Module:
        built = super().build_model({**model, **self.model_keywords})
        if preprocessor := getattr(built, "data_preprocessor", None):
            preprocessor._non_blocking = get_device() == "cuda"  # the batches are pinned
        return built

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
        fetching = explaining_download("get the starting weights", "start from a local file")
        with fetching, loading_no_code(), downloading_by_address():  # for an `init_cfg`
            super()._init_model_weights()

    def train(self) -> nn.Module:
        with self.stepping():
            return super().train()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Use the device's fast kernels, and blame the config if the first step fails."""
        try:
            with fast_kernels(self.cfg), sound_convolutions(self.model, self.cfg):
                yield
        except (AssertionError, RuntimeError) as error:
            refuse_if_out_of_memory(error)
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
            with loading_no_code():
                return super().load_checkpoint(filename, *args, **kwargs)
        checkpoint = self._resumed
        del self._resumed
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint.content)
        checkpoint.load_into(self.plain_model)
        self._has_loaded = True
        return checkpoint.content
