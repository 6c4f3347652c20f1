"""The config keys ``teachers`` and ``unlabelled``."""

from mmengine import Config

from ensemble_plugins.detection.teaching.config import is_taught, student_of, taught
from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint


def set_teachers(config: Config, trained: Checkpoint | None) -> None:
    """Put the model in a ``TaughtDetector`` if it has teachers. A test loads none of them."""
    if trained:
        was_taught = is_taught(trained.config.get("model", config.model))
        config.model = taught(config.model, []) if was_taught else student_of(config.model)
        return
    given = config.get("teachers", config.model.get("teachers"))
    teachers = [given] if isinstance(given, str) else list(given or ())
    config.model = taught(config.model, teachers) if teachers else student_of(config.model)
