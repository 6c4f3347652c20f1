"""The settings under the config key ``teaching``, and fading the teachers' loss as they say."""

from typing import Any

from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ensemble_plugins.app.engine.config.editing import section
from ensemble_plugins.core.checks import check_weight
from ensemble_plugins.teachers.fade import SHARE

_DEFAULTS = {"fade": SHARE, "for_unlabelled": None, "live": False, "size": None, "weight": None}


def teaching_settings(config: Config) -> dict[str, Any]:
    settings = section(config, "teaching", _DEFAULTS) or _DEFAULTS
    if settings["fade"] is not None:
        check_weight("teaching.fade", settings["fade"])
    return settings


class FadeTeachersHook(Hook):
    def before_train_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        share = teaching_settings(runner.cfg)["fade"]
        runner.plain_model.fade.follow(share, runner.iter, runner.max_iters)
