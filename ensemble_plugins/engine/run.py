"""What every stage is given: a job, a config, its splits, and where to work."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmengine import Config

from ensemble_plugins.engine.config.merge_plan import MergePlan
from ensemble_plugins.engine.data.splits import Splits
from ensemble_plugins.engine.job import Job
from ensemble_plugins.teachers.lessons import Lessons


@dataclass(frozen=True)
class Run:
    """Stages never change the config. They derive others from it."""

    job: Job
    config: Config
    work_dir: Path
    device: str
    title: str = ""
    resume: bool = False
    overwrite: bool = False
    splits: Splits | None = None
    """Set once the config is prepared. A merge without data has none."""
    has_auto_epochs: bool = False
    lessons: Lessons | None = None
    """What the teachers say about each training image."""
    notes: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """By name, what each step before the stages found, and the ``seconds`` that it took."""

    @property
    def metric(self) -> str:
        return self.config.get("metric") or self.job.metric

    @property
    def plan(self) -> MergePlan | None:
        return MergePlan.of(self.config)
