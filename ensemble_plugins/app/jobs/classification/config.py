"""Filling in a classifier's config from its data, its network or its checkpoint."""

import numpy as np
from mmengine import Config
from mmengine.registry import DATASETS

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.data.listing import follow_labels, parts_of
from ensemble_plugins.app.engine.data.splits import ALL_BUT_VAL
from ensemble_plugins.app.engine.runner.networks import (
    classifier_names,
    fixed_size,
    without_sources,
)
from ensemble_plugins.app.engine.timm_job import fit_batch_size
from ensemble_plugins.app.jobs.classification.checkpoints import load_trained, thresholds_of
from ensemble_plugins.app.jobs.classification.model import follow_pretrained_config
from ensemble_plugins.classification.host import PREFIX
from ensemble_plugins.core.sizes import height_and_width

_CLASSIFIER = "network.fc"  # among `custom_keys`, the last layer, whatever the network calls it


def _configure_training(config: Config) -> list[str]:
    loader = config.train_dataloader
    cuts_nothing = loader.dataset.get("test_share") == 0
    cuts_nothing = cuts_nothing and config.test_dataloader.dataset.split == "test"
    if cuts_nothing and list(parts_of(loader.dataset)) == ["train"]:  # nothing is left to test on
        if loader.dataset.split not in ("trainval", "all", ALL_BUT_VAL):
            raise ValueError("test_share=0 leaves no test images: use --all-data, or raise it")
        config.all_data = True
    if config.get("all_data"):
        if "split" not in loader.dataset:
            raise ValueError("--all-data needs a data set with a `split`, such as ClassFolders")
        if loader.dataset.split != ALL_BUT_VAL:  # which the calibration has asked for
            loader.dataset.split = "all"
    return fit_batch_size(loader)


def _balance_classes(config: Config) -> None:
    """Weigh each class by the inverse of its share of the training images, if asked to."""
    if config.model.get("class_weight") == "balanced":
        dataset = DATASETS.build(config.train_dataloader.dataset)
        labels, classes = np.array(dataset.labels), len(dataset.metainfo["classes"])
        counts = labels.sum(0) if labels.ndim > 1 else np.bincount(labels, minlength=classes)
        config.model.class_weight = (counts.mean() / counts.clip(min=1)).round(4).tolist()


def _follow_network(config: Config) -> None:
    """Fill in what depends on ``model.name``: the size it is built for, and its last layer."""
    name, kwargs = config.model.name.removeprefix(PREFIX), config.model.get("model_kwargs") or {}
    trains_at, tests_at = (
        loader.dataset.get("size") for loader in (config.train_dataloader, config.test_dataloader)
    )
    if (default := fixed_size(name, kwargs)) and "img_size" not in kwargs:
        if height_and_width(trains_at) != height_and_width(tests_at):
            raise ValueError(
                f"{name} takes one size of image, but training images are {trains_at} pixels "
                f"and test images {tests_at}: set both"
            )
        if tests_at != default:
            config.model.image_size = tests_at
    rates = (config.optim_wrapper.get("paramwise_cfg") or {}).get("custom_keys") or {}
    last = classifier_names(name)
    if _CLASSIFIER in rates and last and "fc" not in last:
        rate = rates.pop(_CLASSIFIER)
        rates.update({f"network.{layer}.": rates.get(f"network.{layer}", rate) for layer in last})


def _follow_checkpoint(config: Config, trained: Checkpoint) -> None:
    """Build the network with the members, size and normalisation that it was trained with."""
    stored = load_trained(trained).data_config
    model = without_sources(config.model.to_dict())
    model.pop("class_weight", None)
    model["ensemble"] = trained.config["model"].get("ensemble")  # whatever the config's is today
    overlay = model["model_kwargs"].setdefault("pretrained_cfg_overlay", {})
    overlay.update(mean=stored["mean"], std=stored["std"])
    config.model = model
    if trained.multi_label:
        config.model.update(multi_label=True, thresholds=thresholds_of(trained, trained.classes))
        config.test_dataloader.dataset.multi_label = True
    if size := trained.config["model"].get("image_size"):
        sides = [size] if isinstance(size, int) else size
        if height_and_width(config.test_dataloader.dataset.size) != height_and_width(size):
            raise ValueError(
                f"{trained.path} takes images of {size} pixels: "
                f"pass --cfg-options test_dataloader.dataset.size={','.join(map(str, sides))}"
            )
        config.model.image_size = size


def configure(config: Config, trained: Checkpoint | None) -> None:
    if trained is not None and trained.config:
        tested = config.test_dataloader.dataset
        tested.update({k: v for k, v in trained.resizing.items() if tested.get(k) == "pretrained"})
    if "name" in config.model:
        follow_pretrained_config(config)
    if trained is None:
        follow_labels(config)
        classes = _configure_training(config)
        _balance_classes(config)
        if "name" in config.model:
            _follow_network(config)
    elif classes := trained.classes:
        config.test_dataloader.dataset.classes = classes
        _follow_checkpoint(config, trained)
    else:
        raise ValueError(f"{trained.path} is from timm's train.py: test it with timm's validate.py")
    if config.model.get("num_classes") not in (None, len(classes)):
        raise ValueError(
            f"model.num_classes is {config.model.num_classes}, but there are {len(classes)} "
            "classes: remove it, since it follows from the data"
        )
    config.model.num_classes = len(classes)
