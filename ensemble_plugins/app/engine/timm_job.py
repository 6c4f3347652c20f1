"""What the jobs share that train a timm network on labelled images."""

from abc import abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.dist import get_world_size
from mmengine.registry import DATASETS
from torch import Tensor, nn

from ensemble_plugins.app.engine.checkpoints import load_from
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.checkpoints.own_model import OwnModel
from ensemble_plugins.app.engine.data.listing import parts_of
from ensemble_plugins.app.engine.data.selection import with_images_of
from ensemble_plugins.app.engine.deploy.predictions import Predictor
from ensemble_plugins.app.engine.job import Job, Loader
from ensemble_plugins.app.engine.runner.networks import create_network, without_sources
from ensemble_plugins.io.labels.samples import Sample


class TimmJob(Job):
    config_keys = frozenset({"merge.bagging"})
    is_pretrained: bool
    """Whether the model is, where the config does not say."""

    def configure(self, config: Config, trained: Checkpoint | None) -> None:
        """Have timm load a ``load_from`` of another job, as it would pretrained weights."""
        source, model = not trained and config.get("load_from"), config.model
        if source and "name" in model and load_from.stored_config(source).get("job") != config.job:
            model.pretrained = True
            model.model_kwargs = {**(model.get("model_kwargs") or {}), load_from.KEYWORD: source}

    def set_model(self, config: Config, name: str) -> None:
        config.model.name = name

    def pretrained_network(self, config: Config) -> nn.Module:
        """Return the config's backbone before training, from images to pooled features."""
        model, size = config.model, config.test_dataloader.dataset.size
        kwargs = {**(model.get("model_kwargs") or {}), "num_classes": 0, "image_size": size}
        name = model.name.removeprefix("ensemble_")
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            return create_network(name, model.get("pretrained", self.is_pretrained), **kwargs)

    @abstractmethod
    def from_own_model(self, own: OwnModel) -> Checkpoint:
        """Return a user's state dict as a checkpoint that predicts, exports and merges."""

    @abstractmethod
    def add_projections(self, config: Config, widths: list[int], weight: float | None) -> None:
        """Make the config's model predict its teachers' vectors."""

    @abstractmethod
    def as_results(self, vectors: Tensor, logits: Tensor, labels: Tensor) -> list[Any]:
        """Return a teacher's outputs for a batch in the form of the model's ``test_step``."""

    @abstractmethod
    def frozen_score(self, vectors: Tensor, labels: Tensor) -> tuple[str, float]:
        """Return the name and the value of a score for a frozen backbone's vectors."""

    @abstractmethod
    def scorer_of_outputs(
        self, trained: Checkpoint, samples: list[Sample] | None, exact: Tensor
    ) -> tuple[str, Callable[[Tensor], float]]:
        """Return a metric's name, and the function that scores the model's outputs by it.

        Without ``samples`` that did not train, it is the agreement with the ``exact`` outputs.
        """

    @abstractmethod
    def predictor(
        self, source: Checkpoint | Path, device: str, network: nn.Module | None = None
    ) -> Predictor:
        """``network`` takes the place of the source's own, between the same steps."""

    def given_parts(self, config: Config) -> set[str]:
        dataset = config.train_dataloader.dataset
        if "split" not in dataset:
            return set()
        if dataset.get("layout", "folders") != "folders":
            return {"train", "test"}
        return set(parts_of(dataset))

    def loader_for(self, checkpoint: Checkpoint, loader: Loader) -> Loader:
        loader = super().loader_for(checkpoint, loader)
        return {**loader, "dataset": {**loader["dataset"], **checkpoint.resizing}}

    def preprocessing(self, checkpoint: Checkpoint) -> dict[str, Any]:
        scaling = checkpoint.normalisation or self.load_model(checkpoint).preprocessing
        images = {"crop_mode": "center", **self.loader_for(checkpoint, {"dataset": {}})["dataset"]}
        return images | {k: list(v) if isinstance(v, tuple) else v for k, v in scaling.items()}

    def batch_norm_loader(self, config: Config) -> tuple[Loader, str]:
        """The training images, prepared as they will be when the model is deployed."""
        dataset = with_images_of(config.test_dataloader.dataset, config.train_dataloader.dataset)
        return {**config.train_dataloader, "dataset": dataset}, "predict"

    def student_config(self, config: Config, member: Checkpoint) -> Config:
        config = super().student_config(config, member)
        config.model = without_sources(config.model)
        return config


def trained_start(config: Config) -> Checkpoint | None:
    """Return a ``load_from`` of this job. ``pretrained_network`` has loaded any other."""
    source = config.get("load_from")
    is_ours = source and not load_from.is_built_in(config, source)
    return load_from.open_source(source) if is_ours else None


def timm_job(job: Job, feature: str) -> TimmJob:
    if not isinstance(job, TimmJob):
        raise ValueError(f"{feature} is only for classifiers and embeddings")
    return job


def fit_batch_size(loader: Loader) -> list[str]:
    """Shrink a batch that ``drop_last`` would never fill, and return the loader's classes."""
    images = DATASETS.build(loader["dataset"])
    loader["batch_size"] = min(loader["batch_size"], max(1, len(images) // get_world_size()))
    return images.metainfo["classes"]
