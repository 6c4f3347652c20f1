"""The config key ``ema``: averaging one run's weights over time."""

from typing import Any

import torch
from mmengine import Config
from mmengine.hooks import EMAHook
from mmengine.model.averaged_model import BaseAveragedModel
from mmengine.registry import MODELS
from mmengine.runner import Runner
from torch import nn

from ensemble_plugins.app.engine.config.editing import section
from ensemble_plugins.app.engine.job import Job
from ensemble_plugins.app.engine.runner.batch_norm import refresh_statistics
from ensemble_plugins.core.averaging import newest_share
from ensemble_plugins.core.checks import check_count, check_weight

_DEFAULTS = {"span": 0.25, "decay": 1.0, "interval": 4, "measure": True}


@MODELS.register_module()
class RecentAverage(BaseAveragedModel):
    """Looks back ``span`` of the run so far, and no further than an EMA with ``decay`` would."""

    def __init__(self, model: nn.Module, span: float, decay: float, interval: int) -> None:
        super().__init__(model, interval, update_buffers=True)
        self.span, self.least_share = span, 1 - decay**interval

    def update_parameters(self, model: nn.Module) -> None:
        if (steps := int(self.steps)) == 0:
            return super().update_parameters(model)
        if steps % self.interval == 0:
            share = max(self.least_share, newest_share(steps, self.span, self.interval))
            newest, own = model.state_dict(), self.avg_parameters
            # Each tensor once, whatever number of names it has, and all in a few calls.
            names = {
                t.data_ptr(): name for name, t in own.items() if t.is_floating_point()
            }.values()
            torch._foreach_lerp_([own[n] for n in names], [newest[n] for n in names], share)
        self.steps += 1


class TimeAverageHook(EMAHook):
    """mmengine's hook, which here ends the training with the average as the only model."""

    def __init__(self, *args: Any, job: Job, measure: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.job, self.measure, self.ended = job, measure, False

    def after_train(self, runner: Runner) -> None:
        self.ema_model.steps.add_(-self.ema_model.steps % self.ema_model.interval)
        self.ema_model.update_parameters(self.src_model)  # the last steps count too
        # Not strict, since a model may have given some layers a second name, as DDQ does.
        self.src_model.load_state_dict(self.ema_model.module.state_dict(), strict=False)
        if self.measure:
            refresh_statistics(self.job, self.src_model, runner.cfg)
        self.ended = True

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if not self.ended:
            super().before_save_checkpoint(runner, checkpoint)


def time_average_hook(job: Job, config: Config) -> TimeAverageHook | None:
    """Return the hook that the config's ``ema`` asks for, if any."""
    if (settings := section(config, "ema", _DEFAULTS)) is None:
        return None
    check_count("ema.interval", settings["interval"])
    for key in ("span", "decay"):
        check_weight(f"ema.{key}", settings[key])
        if not 0 < settings[key] <= 1:
            raise ValueError(f"ema.{key} must be above 0 and at most 1, got {settings[key]}")
    return TimeAverageHook(RecentAverage.__name__, job=job, **settings)
