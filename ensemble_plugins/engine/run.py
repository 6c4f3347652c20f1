"""What every stage is given: a job, a config, its splits, and where to work."""

from dataclasses import dataclass
from pathlib import Path

from mmengine import Config

from ensemble_plugins.engine.config.merge_plan import MergePlan
from ensemble_plugins.engine.data.splits import Splits
from ensemble_plugins.engine.job import Job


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

    @property
    def metric(self) -> str:
        return self.config.get("metric") or self.job.metric

    @property
    def plan(self) -> MergePlan | None:
        return MergePlan.of(self.config)
