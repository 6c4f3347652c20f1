"""What a run's teachers will cost, for the forecast of its time."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ensemble_plugins.engine.run import Run
from ensemble_plugins.engine.runner.hooks.teaching import teaching_settings
from ensemble_plugins.engine.teaching.lessons import (
    frozen_student,
    has_committee,
    lesson_images,
    load_teachers,
    uses_own_head,
)
from ensemble_plugins.engine.teaching.vectors import seconds_to_pass

_EACH_TEACHER = 2.5  # seconds to load it, to find its cached vectors and to fit its head


class TeachingCosts(NamedTuple):
    once: float = 0
    """The seconds for the passes that are not yet cached."""
    each_run: float = 0
    each_image: float = 0
    """In every step, if the teachers run live."""
    unlabelled: Sequence[Path] = ()
    scoring: float = 0
    """To score the teachers themselves, at the end of a comparison."""


def teaching_costs(run: Run, datasets: Mapping[str, Any], scores_teachers: bool) -> TeachingCosts:
    if not has_committee(run):
        return TeachingCosts()
    _, labelled, unlabelled = lesson_images(run, datasets)
    tested = datasets["test"].image_paths() if scores_teachers else []
    teachers, student = load_teachers(run.config), frozen_student(run)
    classes, each_run = datasets["train"].metainfo["classes"], _EACH_TEACHER * len(teachers)

    own = [uses_own_head(t, classes, len(labelled) + len(unlabelled)) for t in teachers]

    def passing(paths: list[Path]) -> Iterable[float]:
        pairs = zip(teachers, own, strict=True)
        passes = [seconds_to_pass(run, t, paths, with_logits=has_head) for t, has_head in pairs]
        return map(math.fsum, zip(*passes, strict=True))

    each_image, once = passing(labelled + unlabelled)
    once += seconds_to_pass(run, student, labelled)[1]
    scoring = each_run + [*passing(tested)][1] if tested else 0
    is_live = teaching_settings(run.config)["live"]
    return TeachingCosts(once, each_run, each_image * is_live, unlabelled, scoring)
