"""A user's own trained model as a teacher."""

from pathlib import Path

from ensemble_plugins.api.jobs import job_named
from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.engine.deploy.export import read_description
from ensemble_plugins.engine.runner.process import left_as_it_was
from ensemble_plugins.teachers.teacher import Teacher


def read_teacher(path: Path, model: str | None) -> Teacher:
    """Open a checkpoint or an export's folder. ``model`` names a bare state dict's network."""
    with left_as_it_was():
        source = path if path.is_dir() else Checkpoint.read(path)
        job = source.job if isinstance(source, Checkpoint) else read_description(path)["job"]
        teacher = job_named(job).as_teacher(source)
    teacher.name = str(path)
    return teacher
