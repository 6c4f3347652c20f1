"""How long a run will take, from its measured speeds and the work that its config asks for."""

import time
from dataclasses import replace

from mmengine import Config
from mmengine.registry import DATASETS

from ensemble_plugins.engine.config.editing import shortened
from ensemble_plugins.engine.config.errors import config_errors
from ensemble_plugins.engine.data.selection import in_scope
from ensemble_plugins.engine.learning_rate import is_auto
from ensemble_plugins.engine.pipeline import prepare
from ensemble_plugins.engine.run import Run
from ensemble_plugins.engine.runner.batch_norm import BATCHES
from ensemble_plugins.engine.runner.hooks.validation import validation_settings
from ensemble_plugins.engine.runner.runner import QuietRunner
from ensemble_plugins.engine.stages.choose import open_choices, settled
from ensemble_plugins.engine.teaching.costs import TeachingCosts, teaching_costs
from ensemble_plugins.engine.timing.speeds import measure_speeds

_FORWARD = 0.3  # of a training step
_HOOKS = 1.03  # a step with its moving average and its logs, over a bare one
_RANGE_TEST_STEPS = 4
_BUILDS_TO_FINISH = 3  # to test the model, to count its operations, and to save it


class Forecast:
    """The seconds of one run, were its schedule cut to a fraction ``share``."""

    def __init__(self, run: Run, *, scores_teachers: bool = False) -> None:
        first = {key: values[0] for key, values in open_choices(run.config).items()}
        self.trial_length = run.config.choose.get("length", 1) if first else 0
        self.run = run = prepare(replace(run, config=settled(run.config, first)))
        assert run.splits is not None
        started = time.monotonic()
        with config_errors(), in_scope(run.config):
            built = {k: DATASETS.build(v["dataset"]) for k, v in run.splits.loaders.items()}
            self.listing = 4 * (time.monotonic() - started)  # a run lists its data several times
            self.teaching: TeachingCosts = teaching_costs(run, built, scores_teachers)
            if self.teaching.unlabelled:
                built["train"].add_unlabelled(self.teaching.unlabelled)
            loader = {**run.config.train_dataloader, "dataset": built["train"]}
            self.epoch_steps = len(QuietRunner.build_dataloader(loader, seed=0))
        self.images = {name: len(dataset) for name, dataset in built.items()}
        self.speeds = measure_speeds(run)
        live = self.teaching.each_image * loader.get("batch_size", 1)
        self.step = _HOOKS * self.speeds.step + live

    @property
    def reading(self) -> float:
        """What the images' first reading costs, which the runs of one command share."""
        return self.speeds.first_read * sum(self.images.values())

    def _training(self, config: Config, slowness: float = 1) -> float:
        epochs = config.train_cfg.get("max_epochs")
        steps = config.train_cfg.max_iters if epochs is None else epochs * self.epoch_steps
        seconds = self.speeds.build + self.speeds.start * self.images["train"]
        if config.get("ema") and self.speeds.has_batch_norm:
            seconds += _FORWARD * self.step * min(BATCHES, self.epoch_steps)
        if validate := validation_settings(config):
            seconds += self._scoring("validation") * (epochs or steps) / validate["every"]
        return seconds + slowness * steps * self.step

    def _scoring(self, part: str) -> float:
        return self.speeds.predict * self.images.get(part, 0)

    def _around(self) -> float:
        """All of a run but its training, its teachers and its scoring."""
        config, build = self.run.config, self.speeds.build
        seconds = self.listing + _BUILDS_TO_FINISH * build
        return seconds + is_auto(config) * (build + _RANGE_TEST_STEPS * self.step)

    def seconds(self, share: float = 1) -> float:
        config, plan = shortened(self.run.config, share), self.run.plan
        total = self._around() + self.teaching.each_run + self._scoring("test")
        if config.get("calibrate") is True:
            total += 2 * (self.speeds.build + self._scoring("validation"))
            total += self._training(shortened(config, 0.1)) if config.get("all_data") else 0
        if not plan:
            return total + self._training(config)
        members = (plan.member_config(config, 0, number) for number in range(plan.members))
        total += self._training(plan.start_config(config))
        total += plan.rounds * sum(map(self._training, members))
        if plan.distils:
            total += self._training(plan.student_config(config), 1 + _FORWARD * plan.members)
        return total + plan.validates * 2 * plan.members * self._scoring("validation")

    def trial_seconds(self, share: float = 1) -> float:
        """Of one short run of ``choose``."""
        config = shortened(self.run.config, share * self.trial_length)
        scoring = self._scoring("validation") or self._scoring("test")
        return self._around() + self._training(config) + scoring
