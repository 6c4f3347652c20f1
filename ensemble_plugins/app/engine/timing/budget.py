"""Stating a command's total time, and shrinking its schedules to fit ``max_seconds``."""

import bisect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mmengine import Config
from mmengine.dist import barrier, broadcast_object_list, is_main_process

from ensemble_plugins.app.engine.config.editing import overridden
from ensemble_plugins.app.engine.config.epochs import SHARE
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.stages.choose import FOLDER, count_trials, following_load_from
from ensemble_plugins.app.engine.timing.forecast import Forecast, measure_pace
from ensemble_plugins.app.engine.workdir import files
from ensemble_plugins.core.checks import check_weight
from ensemble_plugins.io.atomic import write_json
from ensemble_plugins.io.progress import clock, current_command

_SHARES = [0.97**power for power in reversed(range(300))]
_TOLERANCE = 1.15  # of the limit, where even the shortest schedule takes longer


def _limit(run: Run) -> float | None:
    if (limit := run.config.get("max_seconds")) is not None:
        check_weight("max_seconds", limit)
    return limit


def _resumes(run: Run, folders: Sequence[Path]) -> bool:
    return run.resume and not run.overwrite and any(map(files.has_results, folders))


def stored_share(run: Run, folders: Sequence[Path]) -> float | None:
    """Return the share that this limit gave when the runs in ``folders`` began, if they resume."""
    path = run.work_dir / files.BUDGET
    stored = files.read_json(path) if _resumes(run, folders) and files.is_ours(path) else {}
    barrier()
    return stored["share"] if stored and stored["max_seconds"] == _limit(run) else None


def _fitting_share(limit: float, seconds: Callable[[float], float]) -> float:
    spent = current_command().elapsed
    if (least := spent + seconds(_SHARES[0])) > _TOLERANCE * limit:
        raise ValueError(
            f"--time allows {clock(limit)}, and even one epoch takes about {clock(least)}: allow "
            "more, or use fewer --seeds, smaller images or --cfg-options teachers=None"
        )
    aim = 0.97 * limit - spent
    place = bisect.bisect(_SHARES, aim, lo=1, key=seconds)
    return min(_SHARES[place - 1 : place + 1], key=lambda share: abs(seconds(share) - aim))


Planned = Sequence[tuple[Forecast, bool]]
"""The runs that are left: the forecast of each, and whether it is a trial of ``choose``."""


def expect(runs: Planned, share: float) -> None:
    command = current_command()
    command.steps = sum(forecast.steps(share, of_trial=trial) for forecast, trial in runs)
    command.other_seconds = sum(forecast.other_seconds() for forecast, _ in runs)


def _timed(runs: Planned, limit: float) -> Callable[[float], float]:
    """Time each kind of run, and return the seconds that all take at a fraction of the schedule."""
    command, kinds = current_command(), Counter(runs)
    command.deadline = _TOLERANCE * limit
    for forecast in dict.fromkeys(forecast for forecast, _ in runs):
        forecast.pace = measure_pace(forecast.run)
    command.deadline, command.step_seconds = None, runs[0][0].pace.step
    reading = max(each.pace.first_epoch * each.epoch_steps for each, _ in runs)
    return lambda share: (
        reading
        + sum(
            count * (each.other_seconds() + each.pace.step * each.steps(share, of_trial=trial))
            for (each, trial), count in kinds.items()
        )
    )


def plan_time(run: Run, folders: Sequence[Path], runs: Planned) -> float:
    """Return the fraction of its schedule that every run gets. Only a limit needs a trial step."""
    limit, command, share = _limit(run), current_command(), stored_share(run, folders)
    if limit is not None and share is None:
        files.refuse_foreign(path := run.work_dir / files.BUDGET)
        seconds, found = _timed(runs, limit), list[float | ValueError]([1.0])
        try:
            if command.elapsed + seconds(1) > limit:
                found = [_fitting_share(limit, seconds)]
        except ValueError as error:
            found = [error]
        broadcast_object_list(found)  # each rank has a clock of its own
        if isinstance(found[0], ValueError):
            raise found[0]
        share = found[0]
        if is_main_process() and not (path.exists() and _resumes(run, folders)):
            record = {"format_version": 1, "max_seconds": limit, "share": share}
            write_json(path, record)
    share = share or 1.0
    expect(runs, share)
    command.announce(f", with {share:.0%} of the schedule to fit --time" * (share < 1))
    return share


def with_share(config: Config, share: float | None) -> Config:
    return overridden(config, {SHARE: share} if share and share < 1 else {})


def plan_training(run: Run) -> Run:
    """Forecast a ``train``, and return the run with a schedule that fits its limit."""
    folders = [run.work_dir, *run.work_dir.glob(f"{FOLDER}/*/")]
    is_over = (run.work_dir / files.METRICS).exists() or not run.resume
    if is_over and not run.overwrite and files.has_results(run.work_dir):
        return replace(run, config=with_share(run.config, stored_share(run, folders)))
    config = following_load_from(run.config)
    forecast = Forecast(replace(run, config=config))
    share = plan_time(run, folders, [(forecast, True)] * count_trials(config) + [(forecast, False)])
    return replace(run, config=with_share(run.config, share))
