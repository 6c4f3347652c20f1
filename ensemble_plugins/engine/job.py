"""All that the engine knows of a job. Each adapter's ``job`` module implements it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from matplotlib.figure import Figure
from mmengine import Config
from torch import Tensor, nn

from ensemble_plugins.engine.checkpoint import Checkpoint


class Job(Protocol):
    METRIC: str
    """The headline key of ``metrics.json``, unless the config sets ``metric``."""

    def write_demo_data(self, folder: Path) -> None:
        """Write a small data set of images that ship inside a dependency."""

    def configure(self, config: Config, trained: Checkpoint | None) -> None:
        """Fill in what follows from the training data, or from ``trained`` for a test."""

    def deployed(self, checkpoint: Checkpoint) -> tuple[nn.Module, Tensor]:
        """Return the network as it is deployed, and a batch of inputs to it."""

    def export(self, checkpoint: Checkpoint, folder: Path) -> float:
        """Write what the host loads, load it back, and return the largest change in output."""

    def predict(
        self, checkpoint: Checkpoint, paths: Sequence[Path], device: str
    ) -> Iterator[dict[str, Any]]:
        """Yield one JSON record for each image."""

    def pictures(self, details: dict[str, Any]) -> dict[str, Figure]:
        """Draw titled figures from the ``details`` that the job's metric left for each arm."""
