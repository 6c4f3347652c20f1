"""All that the engine knows of a job. Each package in ``app/jobs`` implements it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from mmengine import Config
from mmengine.runner import Runner
from torch import Tensor, nn

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.app.engine.config.stored import with_config
from ensemble_plugins.app.engine.data.framing import FRAMING
from ensemble_plugins.app.engine.deploy.predictions import Predictor
from ensemble_plugins.teachers.teacher import Teacher

Loader = dict[str, Any]
"""The settings of a data loader, as under a config's ``train_dataloader``."""


class Findings(NamedTuple):
    """What the report of one model shows beside its figures."""

    classes: Sequence[Sequence[str]] = ()
    """A header, then a row for each class."""
    mistakes: Sequence[tuple[str, str]] = ()
    """Each an image's path and a caption."""


class Branches:
    """How a merge takes a TreeNet apart. This is for a job whose models have no branches."""

    def without(self, config: Config) -> Config:
        """Return the config of one branch."""
        return config

    def split(self, checkpoint: Checkpoint) -> list[Checkpoint]:
        return [checkpoint]

    def grow(self, checkpoint: Checkpoint, config: Config) -> Checkpoint:
        """Return the config's TreeNet, with every branch started from one model."""
        return checkpoint


class Job(ABC):
    metric: str
    """The headline key of ``metrics.json``, unless the config sets ``metric``."""
    new_layers: tuple[str, ...] = ()
    """Prefixes of the weights that start at random, and so cannot be averaged across starts."""
    config_keys: frozenset[str] = frozenset()
    """Which of ``calibrate`` and ``merge.bagging`` a config of this job may set."""
    branches = Branches()

    # Data and configs

    @abstractmethod
    def write_demo_data(self, folder: Path) -> None:
        """Write a small data set of images that ship inside a dependency."""

    def adapt(self, config: Config, data: Path | None, options: Collection[str]) -> Config:
        """Return a host's own config as one that trains on ``data``, before any options apply.

        For a checkpoint, ``config`` has only ``load_from``. ``options`` are the options' keys.
        """
        return config

    @abstractmethod
    def configure(self, config: Config, trained: Checkpoint | None) -> None:
        """Fill in what follows from the training data, or from ``trained`` for a test."""

    def rehearse(self, runner: Runner) -> None:  # noqa: B027
        """Have the runner raise, before its first step, what its test would raise afterwards."""

    def given_parts(self, config: Config) -> set[str]:
        """Return which of ``train``, ``val`` and ``test`` the user's own data has, if known."""
        return set()

    def loader_for(self, checkpoint: Checkpoint, loader: Loader) -> Loader:
        """Return the loader with its images prepared as the checkpoint's model expects."""
        dataset = {key: value for key, value in loader["dataset"].items() if key not in FRAMING}
        levels = {"levels": checkpoint.levels} if checkpoint.levels else {}
        return {**loader, "dataset": dataset | levels}

    @abstractmethod
    def preprocessing(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return all that says how the model's images are prepared, as values to compare."""

    def batch_norm_loader(self, config: Config) -> tuple[Loader, str]:
        """Return the loader on which batch norm is measured, and the model's ``mode`` for it."""
        return config.train_dataloader, "loss"

    # Models

    @abstractmethod
    def load_model(self, checkpoint: Checkpoint) -> Any:
        """Return the Runner's model with the checkpoint's weights, in eval mode."""

    def import_checkpoint(
        self, checkpoint: Checkpoint, config: Config | None, data: dict[str, Any] | None
    ) -> Checkpoint:
        """Return bare weights, or another trainer's checkpoint, as one that holds its config.

        ``data`` has the ``data_root`` of ``--data``, and the keywords with which to read it.
        """
        if config is None:
            raise ValueError(f"{checkpoint.path} does not say which model it is: pass --config")
        if data is not None:
            self.configure(config, None)
        return with_config(checkpoint, config, checkpoint.state_dict, dataset_meta={"classes": []})

    def student_config(self, config: Config, member: Checkpoint) -> Config:
        """Return the config that goes on training ``member`` on the data of ``config``."""
        config = Config({**config.to_dict(), "model": member.config["model"], "load_from": None})
        for node in nested_dicts(config.model):  # the member's weights take their place
            if any(each.get("type") == "Pretrained" for each in nested_dicts(node.get("init_cfg"))):
                node["init_cfg"] = None
        for name in ("train_dataloader", "val_dataloader", "test_dataloader"):
            if config.get(name):
                config[name] = self.loader_for(member, config[name])
        return config

    @abstractmethod
    def combine(self, outputs: Sequence[list[Any]]) -> list[Any]:
        """Turn each model's ``test_step`` result for one batch into their true ensemble's."""

    @abstractmethod
    def teach(self, student: Any, teachers: Sequence[Any], **settings: Any) -> None:
        """Make the student's loss distil from these models."""

    @abstractmethod
    def as_teacher(self, source: Checkpoint | Path) -> Teacher:
        """Return a trained model, or the export in a folder, as a teacher."""

    @abstractmethod
    def set_model(self, config: Config, name: str) -> None:
        """Apply ``--model``."""

    def calibrate(self, checkpoint: Checkpoint, given: float | list[Any]) -> Checkpoint:
        """Set a temperature or a threshold: the given one, or the best for these results."""
        raise NotImplementedError

    # Deploying

    @abstractmethod
    def deployed(self, checkpoint: Checkpoint) -> tuple[nn.Module, Tensor]:
        """Return the network as it is deployed, and a batch of inputs to it."""

    @abstractmethod
    def export(self, checkpoint: Checkpoint, folder: Path) -> float:
        """Write what the host loads, load it back, and return the largest change in output."""

    def onnx_description(self, checkpoint: Checkpoint) -> tuple[list[str] | None, dict[str, Any]]:
        """Return the names of the ONNX model's outputs, and the entries of its metadata."""
        return None, {"classes": checkpoint.classes}

    @abstractmethod
    def predictor(self, source: Checkpoint | Path, device: str) -> Predictor:
        """Return a function from an upright image to its record. A path is an export's folder."""

    @abstractmethod
    def pictures(self, details: dict[str, Any]) -> dict[str, Figure]:
        """Draw titled figures from the metric's ``details`` of each arm. Ours is the first."""

    def findings(self, details: dict[str, Any]) -> Findings:
        return Findings()
