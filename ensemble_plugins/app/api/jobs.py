"""Finding a job, which imports its host."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ensemble_plugins.app.engine.job import Job


def job_named(name: str) -> "Job":
    if name == "classification":
        from ensemble_plugins.app.jobs.classification.job import ClassificationJob

        return ClassificationJob()
    if name == "retrieval":
        from ensemble_plugins.app.jobs.retrieval.job import RetrievalJob

        return RetrievalJob()
    from ensemble_plugins.app.jobs.detection.job import DetectionJob

    return DetectionJob()
