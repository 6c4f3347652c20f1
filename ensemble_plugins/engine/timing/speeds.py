"""Timing a few steps of a run's model before the run, in a folder that is thrown away."""

import copy
import math
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine.dist import broadcast_object_list, get_world_size
from mmengine.registry import DATASETS
from torch.nn.modules.batchnorm import _BatchNorm

from ensemble_plugins.engine.config.editing import overridden
from ensemble_plugins.engine.config.errors import config_errors
from ensemble_plugins.engine.run import Run
from ensemble_plugins.engine.runner.building import build_runner
from ensemble_plugins.engine.runner.loaders import default_workers
from ensemble_plugins.engine.runner.precision import optim_wrapper_type
from ensemble_plugins.io.progress import quiet

_BATCHES = 2
_LEAST_SECONDS, _MOST_REPEATS = 1.0, 20


class Speeds(NamedTuple):
    """Seconds on the clock."""

    build: float
    """To build the model."""
    step: float
    first_read: float
    """What an image costs more the first time, before its resized copy is kept."""
    start: float
    """What a training spends once on each of its images."""
    predict: float
    """For one image."""
    has_batch_norm: bool = False
    """Whether it has statistics to measure again at the end."""


def _seconds(work: Callable[[], object], device: str) -> float:
    """Every rank gets the first one's time, so that all decide alike."""
    started = time.monotonic()
    work()
    if device != "cpu":
        torch.accelerator.synchronize()
    taken = [time.monotonic() - started]
    broadcast_object_list(taken)
    return taken[0]


def _steady_seconds(work: Callable[[], object], device: str, least: float) -> float:
    """The first call, which compiles kernels, does not count."""
    _seconds(work, device)
    times = [_seconds(work, device)]
    while sum(times) < least and len(times) < _MOST_REPEATS:
        times.append(_seconds(work, device))
    return sorted(times)[(len(times) - 1) // 2]


def _measure(run: Run, folder: Path) -> Speeds:
    config, device = overridden(run.config, {}), run.device
    workers = config.train_dataloader.get("num_workers", default_workers(device))
    config.train_dataloader.num_workers = config.test_dataloader.num_workers = 0
    config.param_scheduler, config.optim_wrapper.optimizer.lr = None, 1e-8
    config.visualizer = {"type": "Visualizer", "_scope_": "mmengine"}  # no back end hears of it
    config.val_cfg = None
    if wrapper := optim_wrapper_type(config, device):
        config.optim_wrapper.type = wrapper
    runner = build_runner(config, folder, device, "")
    with config_errors():
        dataset = DATASETS.build(config.train_dataloader.dataset)
        if hasattr(dataset, "keep_sample"):
            dataset.keep_sample(_BATCHES * config.train_dataloader.batch_size * get_world_size())
        runner.train_on(dataset)
        loader = runner.train_dataloader
        runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
        runner.call_hook("before_run")
        runner._init_model_weights()
    # The first model of a process also paid for imports and downloads.
    build, batches = _seconds(lambda: runner.build_model(config.model), device), list[Any]()

    def read() -> None:
        loader.set_epoch(0)
        batches[:] = islice(loader, _BATCHES)

    def step() -> None:
        runner.model.train_step(copy.deepcopy(next(turns)), runner.optim_wrapper)

    first, again = _seconds(read, device), _seconds(read, device)
    images = len(batches) * config.train_dataloader.get("batch_size", 1) * get_world_size()
    with runner.stepping():
        start = _seconds(lambda: runner.call_hook("before_train"), device)
        loading, turns = _seconds(read, device) / len(batches), cycle(batches)
        runner.model.train()
        for _ in batches[1:]:  # so that no timed step meets an image for the first time
            step()
        compute = _steady_seconds(step, device, _LEAST_SECONDS)
    norms = [layer for layer in runner.model.modules() if isinstance(layer, _BatchNorm)]
    has_batch_norm = any(layer.training for layer in norms)
    scored = run.splits and (run.splits.test or run.splits.validation)
    predict = 0.0
    if scored:
        tested = runner.build_dataloader({**copy.deepcopy(scored.loader), "num_workers": 0})
        runner.model.eval()
        with torch.no_grad():
            predict = _steady_seconds(
                lambda: runner.plain_model.test_step(next(iter(tested))), device, _LEAST_SECONDS / 4
            )
        predict *= len(tested) / len(tested.dataset)
    start = min(start / len(dataset), predict / 2 or math.inf)  # much of it is a fixed cost
    return Speeds(
        build,
        max(compute, loading / workers) if workers else compute + loading,
        max(0, first - again) / images / max(1, workers),
        start + getattr(runner.plain_model, "seconds_once_each", 0),
        predict,
        has_batch_norm,
    )


def measure_speeds(run: Run) -> Speeds:
    """Time a prepared run. This changes nothing about the run that follows."""
    with quiet(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return _measure(run, Path(folder))
