"""All that the engine knows of a job. Each adapter's ``runner/job.py`` implements it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from matplotlib.figure import Figure
from mmengine import Config
from torch import Tensor, nn

from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.engine.config.editing import nested_dicts
from ensemble_plugins.engine.config.stored import described
from ensemble_plugins.engine.data.framing import FRAMING
from ensemble_plugins.engine.deploy.predictions import Predictor
from ensemble_plugins.teachers.teacher import Teacher

if TYPE_CHECKING:  # it imports timm, which detection does without
    from ensemble_plugins.engine.checkpoints.own_model import OwnModel

Loader = dict[str, Any]
"""The settings of a data loader, as under a config's ``train_dataloader``."""


class Findings(NamedTuple):
    """What the report of one model shows beside its figures."""

    classes: Sequence[Sequence[str]] = ()
    """A header, then a row for each class."""
    mistakes: Sequence[tuple[str, str]] = ()
    """Each an image's path and a caption."""


class Job(ABC):
    metric: str
    """The headline key of ``metrics.json``, unless the config sets ``metric``."""
    new_layers: tuple[str, ...] = ()
    """Prefixes of the weights that start at random, and so cannot be averaged across starts."""
    config_keys: frozenset[str] = frozenset()
    """Which of ``calibrate`` and ``merge.bagging`` a config of this job may set."""

    # Data and configs

    @abstractmethod
    def write_demo_data(self, folder: Path) -> None:
        """Write a small data set of images that ship inside a dependency."""

    def adapt(self, config: Config, data: Path | None, options: Collection[str]) -> Config:
        """Return a host's own config as one that trains on ``data``, before any options apply.

        For a checkpoint, ``config`` has only ``load_from``. ``options`` are the options' keys.
        """
        return config

    def follow_labels(self, config: Config) -> None:  # noqa: B027
        """Fill in the ``metric``, and all else that the kind of labels decides for every arm."""

    def set_baseline(self, config: Config) -> None:  # noqa: B027
        """Complete the ``baseline`` of a config that is about to be compared."""

    @abstractmethod
    def configure(self, config: Config, trained: Checkpoint | None) -> None:
        """Fill in what follows from the training data, or from ``trained`` for a test."""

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

    def starts_quickly(self, config: Config) -> bool:
        """Whether a few training steps can be timed without most of the run's work."""
        return True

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
        return described(checkpoint, config, checkpoint.state_dict, dataset_meta={"classes": []})

    def from_own_model(self, own: "OwnModel") -> Checkpoint:
        """Return a user's state dict as a checkpoint that predicts, exports and merges."""
        raise NotImplementedError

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

    def as_teacher(self, source: Checkpoint | Path) -> Teacher:
        """Return a trained model, or the export in a folder, as a teacher of any job."""
        raise ValueError(
            f"{getattr(source, 'path', source)} gives no vectors, so it cannot teach here"
        )

    def set_model(self, config: Config, name: str) -> None:
        """Apply ``--model``."""
        raise ValueError("--model does not apply to this config: set its model with --cfg-options")

    def set_test_flags(self, config: Config, *args: Any, **kwargs: Any) -> None:
        """Apply the flags that ``test`` shares with mmdet's own script."""
        raise ValueError("--out, --show, --show-dir and --tta are for detectors: use `predict`")

    def calibrate(self, checkpoint: Checkpoint, given: float | list[Any]) -> Checkpoint:
        """Set a temperature or a threshold: the given one, or the best for these results."""
        raise NotImplementedError

    def without_branches(self, config: Config) -> Config:
        """Return the config of one branch, where the config's model is a TreeNet."""
        return config

    def split_branches(self, checkpoint: Checkpoint) -> list[Checkpoint]:
        """Return a TreeNet's branches, or else the one model."""
        return [checkpoint]

    def grow_branches(self, checkpoint: Checkpoint, config: Config) -> Checkpoint:
        """Return the config's TreeNet, if it has one, with every branch started from one model."""
        return checkpoint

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

    def export_boxes(self, checkpoint: Checkpoint, path: Path) -> float:
        """Write an ONNX model from an image to boxes, and return how far it is from ours."""
        raise ValueError(f"--onnx-boxes is for a detector: use --onnx for {checkpoint.path}")

    @abstractmethod
    def predictor(self, source: Checkpoint | Path, device: str) -> Predictor:
        """Return a function from an upright image to its record. A path is an export's folder."""

    @abstractmethod
    def pictures(self, details: dict[str, Any]) -> dict[str, Figure]:
        """Draw titled figures from the metric's ``details`` of each arm. Ours is the first."""

    def findings(self, details: dict[str, Any]) -> Findings:
        return Findings()
