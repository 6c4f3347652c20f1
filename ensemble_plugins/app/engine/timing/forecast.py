"""A run's work in training steps, and the pace of its first real ones."""

import statistics
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine import Config
from mmengine.hooks import Hook

from ensemble_plugins.app.engine.config.editing import overridden, shortened
from ensemble_plugins.app.engine.config.epochs import batch_size, epoch_steps
from ensemble_plugins.app.engine.config.errors import config_errors
from ensemble_plugins.app.engine.data.contents import build_listing, listings
from ensemble_plugins.app.engine.data.selection import in_scope
from ensemble_plugins.app.engine.pipeline import prepare
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.runner.building import build_trainer
from ensemble_plugins.app.engine.runner.hooks.validation import validation_settings
from ensemble_plugins.app.engine.stages.choose import open_choices, with_choices
from ensemble_plugins.app.engine.train import SET_UP
from ensemble_plugins.core.ranks import from_all_ranks
from ensemble_plugins.io.progress import quiet

_FORWARD = 0.5  # of a training step, since scoring is in full precision
_LAP_STEPS, _LAP_SECONDS = 20, 1.5


class Pace(NamedTuple):
    """In seconds."""

    start: float = 0
    """From building a training to its first step. Finishing one takes about as long."""
    step: float = 0
    first_epoch: float = 0
    """What a step costs more while its images are read for the first time."""


class _LapsDone(Exception):
    pass


class _LapHook(Hook):
    """Takes the first steps twice, and then stops the training."""

    priority = "LOWEST"

    def _lap(self, runner: Any, most: int) -> list[float]:
        runner.train_dataloader.set_epoch(0)
        times = [time.monotonic()]
        for batch in runner.train_dataloader:
            float(runner.model.train_step(batch, runner.optim_wrapper)["loss"].detach())  # waits
            times.append(from_all_ranks(time.monotonic())[0])
            if len(times) > most or (len(times) > 3 and times[-1] - times[1] > _LAP_SECONDS):
                break
        seconds = torch.tensor(times, dtype=torch.float64).diff().tolist()
        return seconds[1:] or seconds

    def before_train(self, runner: Any) -> None:
        self.ready = time.monotonic()
        runner.model.train()
        first = self._lap(runner, _LAP_STEPS)
        self.cold, self.warm = map(statistics.median, (first, self._lap(runner, len(first) + 1)))
        raise _LapsDone


def measure_pace(run: Run) -> Pace:
    """Begin a prepared run in a folder that is thrown away. Its teachers' vectors stay cached."""
    for step in SET_UP:
        run = step(run)
    config, started = overridden(run.config, {}), time.monotonic()
    config.visualizer = {"type": "Visualizer", "_scope_": "mmengine"}  # no back end hears of it
    with quiet(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        runner = build_trainer(run, config, Path(folder), "")
        runner.register_hook(laps := _LapHook())
        with suppress(_LapsDone):
            runner.train()
    return Pace(laps.ready - started, laps.warm, max(0, laps.cold - laps.warm))


class Forecast:
    """The work of one run, were its schedule cut to a fraction ``share``."""

    def __init__(self, run: Run) -> None:
        first = {key: values[0] for key, values in open_choices(run.config).items()}
        self.trial_length = run.config.choose.get("length", 1) if first else 0
        self.run = run = prepare(replace(run, config=with_choices(run.config, first)))
        assert run.splits is not None
        with config_errors(), in_scope(run.config):
            self.epoch_steps, images = epoch_steps(run.config), _FORWARD / batch_size(run.config)
            self.passes = {
                name: images * sum(len(build_listing(node)) for node in listings(loader["dataset"]))
                for name, loader in run.splits.loaders.items()
            }
        self.pace = Pace()

    def _training(self, config: Config) -> float:
        epochs, validate = config.train_cfg.get("max_epochs"), validation_settings(config)
        steps = config.train_cfg.max_iters if epochs is None else epochs * self.epoch_steps
        scorings = (epochs or steps) / validate["every"] if validate else 0
        return steps + scorings * self.passes.get("validation", 0)

    def steps(self, share: float = 1, *, of_trial: bool = False) -> float:
        config = shortened(self.run.config, share * (self.trial_length if of_trial else 1))
        steps = self.passes.get("test", 0) + 2 * self.passes.get("validation", 0)
        if of_trial or not (plan := self.run.plan):
            return steps + self._training(config)
        members = (plan.member_config(config, 0, number) for number in range(plan.members))
        steps += self._training(plan.start_config(config))
        steps += plan.rounds * sum(map(self._training, members))
        taught = plan.distils * self._training(plan.student_config(config))
        return steps + taught * (1 + _FORWARD * plan.members)

    def other_seconds(self) -> float:
        plan = self.run.plan
        return self.pace.start * (2 + (plan.rounds * plan.members if plan else 0))
