"""Which of a run's images its teachers and its start have trained on."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ensemble_plugins.app.engine.checkpoints.load_from import open_source, start_file
from ensemble_plugins.app.engine.data.contents import Contents
from ensemble_plugins.app.engine.data.selection import in_scope
from ensemble_plugins.app.engine.data.trained_on import trained_on
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.teachers.teacher import Teacher


def record_of_source(run: Run, source: object) -> np.ndarray | None:
    """Return the signatures of the images that trained a teacher or a start, if it has them."""
    is_file = isinstance(source, str) and ("://" in source or start_file(source).is_file())
    return trained_on(open_source(str(source)), run.config) if is_file else None


def seen_images(run: Run, teachers: Sequence[Teacher], classes: int) -> dict[str, Tensor]:
    """Mark the images that each teacher, and then the student, trained on, by the split's name.

    A teacher with no record that may come from this data is taken to have seen all of its
    training part, from which the validation images may be cut.
    """
    assert run.splits is not None
    sources = *run.config.teachers, run.config.get("load_from")
    records = [record_of_source(run, source) for source in sources]
    doubted = [teacher.may_know(classes) for teacher in teachers] + [False]
    if not any(doubted) and all(record is None for record in records):
        return {}
    has_own_validation = {"val", "test"} <= run.job.given_parts(run.config)
    seen = {}
    for name in run.splits.loaders.keys() - {"test"}:
        loader = run.splits.loaders[name]
        is_cut = loader["dataset"].get("split") == "val" and not has_own_validation
        with in_scope(run.config):
            images = Contents(loader)
        rows = [
            np.full(len(images.paths), doubt and (name == "train" or is_cut))
            if record is None
            else images.copies_of(record, with_groups=True)
            for record, doubt in zip(records, doubted, strict=True)
        ]
        seen["train" if name == "train" else "val"] = torch.from_numpy(np.stack(rows))
    return seen
