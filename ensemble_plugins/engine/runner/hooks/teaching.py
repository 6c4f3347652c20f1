"""The settings under the config key ``teaching``, and fading the teachers' loss as they say."""

from typing import Any

from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ensemble_plugins.core.checks import check_weight
from ensemble_plugins.engine.config.editing import section
from ensemble_plugins.teachers.lessons import Lessons
from ensemble_plugins.teachers.projections import FADE, fading

_DEFAULTS = {"fade": FADE, "for_unlabelled": None, "live": False, "size": None, "weight": None}


def teaching_settings(config: Config) -> dict[str, Any]:
    settings = section(config, "teaching", _DEFAULTS) or _DEFAULTS
    if settings["fade"] is not None:
        check_weight("teaching.fade", settings["fade"])
    return settings


class FadeTeachersHook(Hook):
    def __init__(self, lessons: Lessons, config: Config) -> None:
        self.lessons, self.fade = lessons, teaching_settings(config)["fade"]

    def before_train_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        self.lessons.strength = fading(runner.iter, self.fade and self.fade * runner.max_iters)
