"""All that the engine knows of a job. Each adapter's ``job`` module implements it."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from matplotlib.figure import Figure
from mmengine import Config
from PIL import Image
from torch import Tensor, nn

from ensemble_plugins.engine.checkpoint import Checkpoint

_COSTS = {"correlation", "error", "flops", "loss", "miss", "nll", "parameters", "seconds"}


def lower_is_better(metric: str) -> bool:
    """Whether a key of ``metrics.json`` is a cost, such as ``nll``, and not a rate of success."""
    return not _COSTS.isdisjoint(re.split("[^a-z]", metric.lower()))


class Job(Protocol):
    METRIC: str
    """The headline key of ``metrics.json``, unless the config sets ``metric``."""

    @property
    def merging(self) -> Any:
        """The module with the functions that ``engine/merger.py`` lists."""

    def write_demo_data(self, folder: Path) -> None:
        """Write a small data set of images that ship inside a dependency."""

    def configure(self, config: Config, trained: Checkpoint | None) -> None:
        """Fill in what follows from the training data, or from ``trained`` for a test."""

    def deployed(self, checkpoint: Checkpoint) -> tuple[nn.Module, Tensor]:
        """Return the network as it is deployed, and a batch of inputs to it."""

    def export(self, checkpoint: Checkpoint, folder: Path) -> float:
        """Write what the host loads, load it back, and return the largest change in output."""

    def predictor(
        self, source: Checkpoint | Path, device: str
    ) -> Callable[[Image.Image], dict[str, Any]]:
        """Return a function from an upright image to its record. A path is an export's folder."""

    def pictures(self, details: dict[str, Any]) -> dict[str, Figure]:
        """Draw titled figures from the ``details`` that the job's metric left for each arm."""
