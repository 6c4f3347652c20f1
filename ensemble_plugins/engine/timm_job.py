"""What the jobs share that train a timm network on labelled images."""

from pathlib import Path

from mmengine import Config
from mmengine.dist import get_world_size
from mmengine.registry import DATASETS

from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.engine.checkpoints import load_from
from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.engine.config.editing import loader_nodes
from ensemble_plugins.engine.job import Job, Loader
from ensemble_plugins.engine.runner.networks import without_sources
from ensemble_plugins.io.labels.samples import CLASS_FOLDERS
from ensemble_plugins.io.labels.splits import read_parts


class TimmJob(Job):
    config_keys = frozenset({"merge.bagging"})

    def configure(self, config: Config, trained: Checkpoint | None) -> None:
        """Have timm load a ``load_from`` of another job, as it would pretrained weights."""
        source, model = not trained and config.get("load_from"), config.model
        if source and "name" in model and load_from.stored_config(source).get("job") != config.job:
            model.pretrained = True
            model.model_kwargs = {**(model.get("model_kwargs") or {}), load_from.KEYWORD: source}

    def set_class_folders(self, config: Config, which: str) -> None:
        check_choice("--classes", which, CLASS_FOLDERS)
        for node in loader_nodes(config):
            if "split" in node:
                node["class_folders"] = which

    def given_parts(self, config: Config) -> set[str]:
        dataset = config.test_dataloader.dataset
        if dataset.get("layout", "folders") != "folders":
            return set()
        return set(read_parts(Path(dataset.data_root), dataset.get("class_folders", "top")))

    def loader_for(self, checkpoint: Checkpoint, loader: Loader) -> Loader:
        loader = super().loader_for(checkpoint, loader)
        return {**loader, "dataset": {**loader["dataset"], **checkpoint.resizing}}

    def batch_norm_loader(self, config: Config) -> tuple[Loader, str]:
        """The training images, prepared as they will be when the model is deployed."""
        dataset = {**config.test_dataloader.dataset, "split": config.train_dataloader.dataset.split}
        return {**config.train_dataloader, "dataset": dataset}, "predict"

    def student_config(self, config: Config, member: Checkpoint) -> Config:
        config = super().student_config(config, member)
        config.model = without_sources(config.model)
        return config


def fit_batch_size(loader: Loader) -> list[str]:
    """Shrink a batch that ``drop_last`` would never fill, and return the loader's classes."""
    images = DATASETS.build(loader["dataset"])
    loader["batch_size"] = min(loader["batch_size"], max(1, len(images) // get_world_size()))
    return images.metainfo["classes"]
