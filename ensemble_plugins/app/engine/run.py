"""What every stage is given: a job, a config, its splits, and where to work."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mmengine import Config

from ensemble_plugins.app.engine.config.merge_plan import MergePlan
from ensemble_plugins.app.engine.data.splits import Splits
from ensemble_plugins.app.engine.job import Job
from ensemble_plugins.teachers.frozen import Teachers


class Teaching(NamedTuple):
    teachers: Teachers
    unlabelled: list[Path]
    ids: dict[Path, int] | None
    """Each image's sample id. Without them, the teachers run on each batch."""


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
    teaching: Teaching | None = None
    notes: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """By name, what each step before the stages found, and the ``seconds`` that it took."""

    @property
    def metric(self) -> str:
        return self.config.get("metric") or self.job.metric

    @property
    def plan(self) -> MergePlan | None:
        return MergePlan.of(self.config)
