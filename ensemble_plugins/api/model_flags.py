"""The flags that name a run's models."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ensemble_plugins.engine.config.editing import overridden
from ensemble_plugins.engine.run import Run


def with_models(
    run: Run,
    model: str | None,
    teachers: Sequence[str | Path] | None,
    unlabelled: str | Path | None,
) -> Run:
    """Apply ``--model``, ``--teacher`` and ``--unlabelled``."""
    config = overridden(run.config, {})
    if model is not None:
        run.job.set_model(config, model)
    if (teachers := config.get("teachers") if teachers is None else teachers) is not None:
        given = [teachers] if isinstance(teachers, str | Path) else teachers
        config.teachers = [str(each) if isinstance(each, Path) else each for each in given]
    if unlabelled := unlabelled or config.get("unlabelled"):
        if not Path(unlabelled).exists():
            raise FileNotFoundError(f"no images at {unlabelled}: check --unlabelled")
        config.unlabelled = str(Path(unlabelled).resolve())
    return replace(run, config=config)
