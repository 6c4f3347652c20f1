"""Finding a job's adapter, which imports its host."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ensemble_plugins.engine.job import Job


def job_named(name: str) -> "Job":
    return import_module(f"ensemble_plugins.{name}.runner.job").JOB
