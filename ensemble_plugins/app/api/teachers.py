"""A user's own trained model as a teacher."""

from pathlib import Path

from ensemble_plugins.app.api.jobs import job_named
from ensemble_plugins.app.api.sources import open_model
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.runner.process import restoring_process_state
from ensemble_plugins.teachers.teacher import Teacher


def read_teacher(path: Path, model: str | None) -> Teacher:
    """Open a checkpoint or an export's folder. ``model`` names a bare state dict's network."""
    with restoring_process_state():
        stored = None if path.is_dir() else Checkpoint.read(path)
        is_bare = stored is not None and not stored.config and "arch" not in stored.content
        job, source = open_model(path, model if is_bare else None)
        teacher = job_named(job).as_teacher(source)
    teacher.name, teacher.is_file = str(path), True
    if not isinstance(source, Path) and not source.classes:
        teacher.classes = []  # numbers, which say nothing of the classes' order
    return teacher
