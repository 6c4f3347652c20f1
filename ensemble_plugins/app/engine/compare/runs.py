"""The runs of a comparison: each made once, with word of how many remain."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import barrier, is_main_process

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import overridden
from ensemble_plugins.app.engine.data.leaks import unseen
from ensemble_plugins.app.engine.data.selection import read_alike
from ensemble_plugins.app.engine.data.splits import Part
from ensemble_plugins.app.engine.data.trained_on import recorded
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.runner.hooks.divergence import DivergedError
from ensemble_plugins.app.engine.scoring import Scorer
from ensemble_plugins.app.engine.stages import choose
from ensemble_plugins.app.engine.teaching.scores import score_teachers
from ensemble_plugins.app.engine.timing.budget import Planned, expect, plan_time, stored_share
from ensemble_plugins.app.engine.timing.forecast import Forecast
from ensemble_plugins.app.engine.train import train
from ensemble_plugins.app.engine.workdir import files
from ensemble_plugins.io.atomic import write_json
from ensemble_plugins.io.progress import clock, current_command, say


class Runs:
    """Trains into ``work_dir/<arm>/<folder>``, and reuses what is already there."""

    def __init__(self, run: Run) -> None:
        self.run = replace(run, resume=True)
        self.left: Counter[str] = Counter()
        self.forecasts: dict[str, Forecast] = {}
        self.share = 1.0

    def announce(self, runs: Sequence[tuple[str, str]], arms: Mapping[str, Config]) -> float | None:
        """Say how long ``runs`` will take, each an arm and a folder. Return ``--time``'s share."""
        self.left = Counter(arm for arm, folder in runs if not self.is_finished(arm, folder))
        reused = len(runs) - self.left.total()
        say(f"compare: {self.left.total()} runs to make" + f", {reused} to reuse" * (reused > 0))
        if self.left:
            return self._plan(arms)
        return stored_share(self.run, self._begun(arms))

    def _begun(self, arms: Mapping[str, Config]) -> list[Path]:
        places = [f"{arm}/{run}" for arm in (*arms, choose.FOLDER) for run in ("*/", "tuned*/*/")]
        return [folder for place in places for folder in self.run.work_dir.glob(place)]

    def _plan(self, arms: Mapping[str, Config]) -> float:
        for name in (name for name in arms if self.left[name] or name == "baseline"):
            self.forecasts[name] = Forecast(replace(self.run, config=arms[name], resume=False))
        self.share = plan_time(self.run, self._begun(arms), self._remaining())
        return self.share

    def _remaining(self) -> Planned:
        single, left = self.forecasts["baseline"], self.left.elements()
        return [(self.forecasts.get(arm, single), arm not in self.forecasts) for arm in left]

    def is_finished(self, arm: str, folder: str) -> bool:
        return (
            not self.run.overwrite and (self.run.work_dir / arm / folder / files.METRICS).exists()
        )

    def _count(self, arm: str) -> None:
        self.left[arm] -= 1
        if self.forecasts:
            expect(self._remaining(), self.share)
        if self.left.total() > 0:
            about = f", about {clock(left)}" if (left := current_command().left) else ""
            say(f"compare: {self.left.total()} runs left{about}")

    def metrics(self, arm: str, folder: str, config: Config) -> dict[str, Any]:
        is_new = not self.is_finished(arm, folder)
        place, title = self.run.work_dir / arm / folder, f"{arm}/{folder}"
        try:
            metrics = train(replace(self.run, config=config, work_dir=place, title=title))
        except DivergedError:  # such a trial is over too
            self._count(arm)
            raise
        if is_new:
            self._count(arm)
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
            for model in job.branches.split(Checkpoint.read(path))
        ]
        metrics = scorer.score(scorer.combine(outputs)) | {"members": len(outputs)}
        if is_main_process():
            write_json(kept, {"format_version": 1, "stamps": stamps, "metrics": metrics})
        return metrics
