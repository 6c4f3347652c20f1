"""The runs of a comparison: each made once, with word of how many remain."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import barrier, is_main_process

from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.engine.config.editing import overridden
from ensemble_plugins.engine.data.leaks import unseen
from ensemble_plugins.engine.data.selection import read_alike
from ensemble_plugins.engine.data.splits import Part
from ensemble_plugins.engine.data.trained_on import recorded
from ensemble_plugins.engine.run import Run
from ensemble_plugins.engine.runner.hooks.divergence import DivergedError
from ensemble_plugins.engine.scoring import Scorer
from ensemble_plugins.engine.stages import choose
from ensemble_plugins.engine.teaching.scores import score_teachers
from ensemble_plugins.engine.timing.budget import can_forecast, plan_time, stored_share
from ensemble_plugins.engine.timing.forecast import Forecast
from ensemble_plugins.engine.train import train
from ensemble_plugins.engine.workdir import files
from ensemble_plugins.io.atomic import write_json
from ensemble_plugins.io.progress import clock, current_command, say

_REPORT_SECONDS = 2


class Runs:
    """Trains into ``work_dir/<arm>/<folder>``, and reuses what is already there."""

    def __init__(self, run: Run) -> None:
        self.run = replace(run, resume=True)
        self.left: Counter[str] = Counter()
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.forecasts: dict[str, Forecast] = {}
        self.share = 1.0

    def announce(self, runs: Sequence[tuple[str, str]], arms: Mapping[str, Config]) -> float | None:
        """Say how long ``runs`` will take, each an arm and a folder. Return ``--time``'s share."""
        self.left = Counter(arm for arm, folder in runs if not self.is_finished(arm, folder))
        reused = len(runs) - self.left.total()
        say(f"compare: {self.left.total()} runs to make" + f", {reused} to reuse" * (reused > 0))
        if self.left and can_forecast(self.run):
            return self._plan(arms)
        return stored_share(self.run, self._begun(arms))

    def _begun(self, arms: Mapping[str, Config]) -> list[Path]:
        places = [f"{arm}/{run}" for arm in (*arms, choose.FOLDER) for run in ("*/", "tuned*/*/")]
        return [folder for place in places for folder in self.run.work_dir.glob(place)]

    def _plan(self, arms: Mapping[str, Config]) -> float:
        for name in (name for name in arms if self.left[name] or name == "baseline"):
            run = replace(self.run, config=arms[name], resume=False)
            self.forecasts[name] = Forecast(run, scores_teachers=name == "ensemble")
        once = sum(each.teaching.once for each in self.forecasts.values())
        once += self.forecasts["baseline"].reading
        folders = self._begun(arms)
        self.share = plan_time(self.run, folders, lambda share: once + self._remaining(share))
        return self.share

    def _next_seconds(self, arm: str, share: float) -> float:
        if later := self.seconds[arm][1:]:  # the first run also paid for what the others share
            return statistics.fmean(later)
        if arm == choose.FOLDER:
            return self.forecasts["baseline"].trial_seconds(share)
        return self.forecasts[arm].seconds(share)

    def _remaining(self, share: float) -> float:
        ending = _REPORT_SECONDS + sum(each.teaching.scoring for each in self.forecasts.values())
        left = +self.left
        return ending + sum(count * self._next_seconds(arm, share) for arm, count in left.items())

    def is_finished(self, arm: str, folder: str) -> bool:
        return (
            not self.run.overwrite and (self.run.work_dir / arm / folder / files.METRICS).exists()
        )

    def _count(self, arm: str, seconds: float) -> None:
        self.left[arm] -= 1
        self.seconds[arm].append(seconds)
        if self.forecasts:
            current_command().expect(left := self._remaining(self.share))
        if self.left.total() > 0:
            about = f", about {clock(left)}" if self.forecasts else ""
            say(f"compare: {self.left.total()} runs left{about}")

    def metrics(self, arm: str, folder: str, config: Config) -> dict[str, Any]:
        started, is_new = time.monotonic(), not self.is_finished(arm, folder)
        place, title = self.run.work_dir / arm / folder, f"{arm}/{folder}"
        if forecast := self.forecasts.get(arm, self.forecasts.get("baseline")):
            current_command().step_seconds = forecast.step
        try:
            metrics = train(replace(self.run, config=config, work_dir=place, title=title))
        except DivergedError:  # such a trial is over too
            self._count(arm, time.monotonic() - started)
            raise
        if is_new:
            self._count(arm, time.monotonic() - started)
        return metrics

    def teachers(self, config: Config) -> dict[str, Any]:
        return score_teachers(replace(self.run, config=config, resume=False))

    def together(
        self, folders: Sequence[str], config: Config, note: str
    ) -> dict[str, float] | None:
        """Score the true ensemble of the models in ``folders``, unless they were deleted.

        The scores are kept in the folder ``note`` until one of the models changes.
        """
        paths = [self.run.work_dir / folder / files.FINAL for folder in folders]
        if not all(path.exists() for path in paths):
            return None
        kept, stamps = (
            self.run.work_dir / note / files.CEILING,
            [p.stat().st_mtime_ns for p in paths],
        )
        files.refuse_foreign(kept)
        stored = files.read_json(kept) if kept.exists() else {}
        barrier()
        if stored.get("stamps") == stamps:
            return stored["metrics"]
        job, config = self.run.job, overridden(config, {})
        read_alike(config)
        job.configure(config, last := Checkpoint.read(self.run.work_dir / note / files.FINAL))
        part = Part(config.test_dataloader, config.test_evaluator)
        scorer = Scorer(self.run, unseen(config, part, recorded(last), note))
        outputs = [
            scorer.predict(model, folder)
            for folder, path in zip(folders, paths, strict=True)
            for model in job.split_branches(Checkpoint.read(path))
        ]
        metrics = scorer.score(scorer.combine(outputs)) | {"members": len(outputs)}
        if is_main_process():
            write_json(kept, {"format_version": 1, "stamps": stamps, "metrics": metrics})
        return metrics
