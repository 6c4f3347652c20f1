"""Fitting one model: an ordinary Runner run that ends in ``final.pth``."""

import copy
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmengine import Config
from mmengine.dist import barrier, is_main_process
from mmengine.runner import Runner

from ensemble_plugins.engine import workdir
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.ema import time_average_hook
from ensemble_plugins.engine.machine import place_runner, set_precision
from ensemble_plugins.engine.runner import FINAL, LAST, build_runner
from ensemble_plugins.io.weights import write_weights


@contextmanager
def config_errors() -> Iterator[None]:
    """Report a component that refuses its settings as a fault of the config."""
    try:
        yield
    except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError) as error:
        reason = str(error).strip("'\"").partition(". Please check")[0]
        raise ValueError(
            f"cannot build the config: {reason}. Check it and --cfg-options"
        ) from error


def runner_for(config: Config, work_dir: Path, device: str, title: str) -> Runner:
    """Build a Runner from a copy of ``config``."""
    gc.collect()  # a finished Runner is a cycle, and would keep its model on the device
    # The Runner saves its config in the work folder, under the name of the file that it came from.
    config = Config(config.to_dict(), filename=workdir.name_of_dump(config, work_dir))
    config.work_dir = str(work_dir)
    place_runner(config, device)
    with config_errors():
        return build_runner(config, title)


def trainer_for(
    config: Config, work_dir: Path, device: str, title: str, *, resume: bool = True
) -> Runner:
    """Build all that training needs, so that a fault shows before anything is written."""
    config = copy.deepcopy(config)
    config.resume = resume and (work_dir / LAST).exists()
    if config.resume:
        config.load_from = str(work_dir / LAST)
    set_precision(config, device)
    runner = runner_for(config, work_dir, device, title)
    if hook := time_average_hook(config):
        runner.register_hook(hook)
    with config_errors():
        runner.train_loop  # noqa: B018
        runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    return runner


def fit(runner: Runner) -> Checkpoint:
    """Train to the end, unless that was done, and return ``final.pth``."""
    work_dir = Path(runner.work_dir)
    finished = (work_dir / FINAL).exists()
    barrier()
    if not finished:
        runner.train()
    barrier()
    if is_main_process():
        (work_dir / LAST).unlink(missing_ok=True)
    return Checkpoint.read(work_dir / FINAL)


def save(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """Write a checkpoint that every rank holds in memory."""
    barrier()  # no rank is still reading what this replaces
    if is_main_process():
        write_weights(path, checkpoint.content)
    barrier()
    return Checkpoint(path, checkpoint.content)
