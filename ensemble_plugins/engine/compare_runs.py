"""The runs of a comparison: each made once, with word of how many remain."""

import copy
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import barrier, is_main_process

from ensemble_plugins.engine import workdir
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.evaluate import Bench
from ensemble_plugins.engine.job import Job
from ensemble_plugins.engine.merger import merger_of
from ensemble_plugins.engine.run import train
from ensemble_plugins.engine.runner import FINAL
from ensemble_plugins.io.atomic import write_json


class Runs:
    """Trains into ``work_dir/<arm>/<folder>``, and reuses what is already there."""

    def __init__(self, job: Job, work_dir: Path, device: str, overwrite: bool = False) -> None:
        self.job, self.work_dir, self.device, self.overwrite = job, work_dir, device, overwrite
        self.left: Counter[str] = Counter()
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def _say(self, text: str) -> None:
        if is_main_process():
            print(f"compare: {text}", file=sys.stderr)

    def announce(self, runs: Sequence[tuple[str, str]]) -> None:
        """Say how many runs, each an arm and a folder, are to be made."""
        self.left = Counter(arm for arm, folder in runs if not self.is_finished(arm, folder))
        reused = len(runs) - self.left.total()
        self._say(f"{self.left.total()} runs to make" + f", {reused} to reuse" * (reused > 0))

    def is_finished(self, arm: str, folder: str) -> bool:
        return not self.overwrite and (self.work_dir / arm / folder / workdir.METRICS).exists()

    def _count(self, arm: str, seconds: float) -> None:
        self.left[arm] -= 1
        self.seconds[arm].append(seconds)
        means = {name: statistics.fmean(values) for name, values in self.seconds.items()}
        usual = statistics.fmean(means.values())
        remains = sum(count * means.get(name, usual) for name, count in self.left.items())
        if self.left.total():
            self._say(f"{self.left.total()} runs left, about {timedelta(seconds=round(remains))}")

    def metrics(self, arm: str, folder: str, config: Config) -> dict[str, Any]:
        started, is_new = time.monotonic(), not self.is_finished(arm, folder)
        options: dict[str, Any] = {"title": f"{arm}/{folder}", "overwrite": self.overwrite}
        try:
            place = self.work_dir / arm / folder
            return train(self.job, config, place, device=self.device, resume=True, **options)
        finally:  # a trial that diverges is over too
            if is_new:
                self._count(arm, time.monotonic() - started)

    def together(
        self, folders: Sequence[str], config: Config, note: str
    ) -> dict[str, float] | None:
        """Score the true ensemble of the models in ``folders``, unless they were deleted.

        The scores are kept in the folder ``note`` until one of the models changes.
        """
        paths = [self.work_dir / folder / FINAL for folder in folders]
        if not all(path.exists() for path in paths):
            return None
        kept, stamps = self.work_dir / note / workdir.CEILING, [p.stat().st_mtime_ns for p in paths]
        stored = workdir.read_json(kept) if kept.exists() else {}
        barrier()
        if stored.get("stamps") == stamps:
            return stored["metrics"]
        merger, answers = merger_of(self.job), []
        config = copy.deepcopy(merger.without_branches(config))
        self.job.configure(config, Checkpoint.read(self.work_dir / note / FINAL))
        bench = Bench(merger, config, self.work_dir, self.device)
        for folder, path in zip(folders, paths, strict=True):
            answers += [
                bench.answers(one, folder) for one in merger.branches_of(Checkpoint.read(path))
            ]
        metrics = bench.scores(bench.together(answers)) | {"members": len(answers)}
        if is_main_process():
            write_json(kept, {"format_version": 1, "stamps": stamps, "metrics": metrics})
        return metrics
