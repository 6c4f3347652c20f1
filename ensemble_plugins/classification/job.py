"""Classification, as the engine sees it."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from matplotlib.figure import Figure
from mmengine import Config
from mmengine.dist import get_world_size
from mmengine.registry import DATASETS
from PIL import Image
from timm.data import create_transform
from timm.models._hub import save_for_hf
from torch import Tensor, nn

from ensemble_plugins.classification import cifar_models, components  # noqa: F401 - registers them
from ensemble_plugins.classification.folding import fold
from ensemble_plugins.classification.head import head_of, is_ensemble
from ensemble_plugins.classification.model import follow_pretrained_config
from ensemble_plugins.classification.registry import PREFIX
from ensemble_plugins.classification.trained import load_exported, load_trained
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.data import write_digits
from ensemble_plugins.engine.export import largest_difference, write_program
from ensemble_plugins.engine.networks import classifier_names, has_fixed_size, without_sources
from ensemble_plugins.engine.records import Predictor
from ensemble_plugins.engine.report import new_plot
from ensemble_plugins.io.splits import read_parts

METRIC = "accuracy"
_DEMO_TRAINING_IMAGES = 300
_CLASSES_SHOWN = 30
_CLASSIFIER = "network.fc"  # among `custom_keys`, the last layer, whatever the network calls it
_MODES = {1: "L", 3: "RGB"}


def write_demo_data(folder: Path) -> None:
    def place(number: int, digit: int) -> Path:
        return folder / ("train" if number < _DEMO_TRAINING_IMAGES else "test") / str(digit)

    write_digits(place)


def _read_alike(config: Config) -> None:
    """Have both loaders cut the images the same way, or the test would hold training images."""
    datasets = config.train_dataloader.dataset, config.test_dataloader.dataset
    if datasets[0].get("data_root") != datasets[1].get("data_root"):
        return
    for key in ("test_share", "class_folders"):
        stated = {each[key] for each in datasets if key in each}
        if len(stated) > 1:
            raise ValueError(f"the training and test data sets differ in {key}: set it once")
        for each, value in product(datasets, stated):
            each[key] = value


def _configure_training(config: Config) -> list[str]:
    _read_alike(config)
    loader = config.train_dataloader
    if loader.dataset.get("test_share") == 0 and config.test_dataloader.dataset.split == "test":
        root, folders = Path(loader.dataset.data_root), loader.dataset.get("class_folders", "top")
        if list(read_parts(root, folders)) == ["train"]:  # nothing is left to test on
            if loader.dataset.split != "trainval":
                raise ValueError("test_share=0 leaves no test images: use --all-data, or raise it")
            config.all_data = True
    if config.get("all_data"):
        if "split" not in loader.dataset:
            raise ValueError("--all-data needs a data set with a `split`, such as ClassFolders")
        loader.dataset.split = "all"
    images = DATASETS.build(loader.dataset)
    # drop_last would leave a very small data set with no batch at all.
    loader.batch_size = min(loader.batch_size, max(1, len(images) // get_world_size()))
    return images.metainfo["classes"]


def _follow_network(config: Config) -> None:
    """Fill in what depends on ``model.name``: the size it is built for, and its last layer."""
    name, kwargs = config.model.name.removeprefix(PREFIX), config.model.get("model_kwargs") or {}
    trains_at, tests_at = (
        loader.dataset.get("size") for loader in (config.train_dataloader, config.test_dataloader)
    )
    if has_fixed_size(name, kwargs) and "img_size" not in kwargs:
        if trains_at != tests_at:
            raise ValueError(
                f"{name} takes one size of image, but training images are {trains_at} pixels "
                f"and test images {tests_at}: set both"
            )
        if tests_at != timm.get_pretrained_cfg(name).input_size[-1]:
            config.model.image_size = tests_at
    rates = (config.optim_wrapper.get("paramwise_cfg") or {}).get("custom_keys") or {}
    last = classifier_names(name)
    if _CLASSIFIER in rates and last and "fc" not in last:
        rate = rates.pop(_CLASSIFIER)
        rates.update({f"network.{layer}.": rates.get(f"network.{layer}", rate) for layer in last})


def _follow_checkpoint(config: Config, trained: Checkpoint) -> None:
    """Build the network for the size and the normalisation that it was trained with."""
    stored = load_trained(trained).data_config
    model = without_sources(config.model.to_dict())
    overlay = model["model_kwargs"].setdefault("pretrained_cfg_overlay", {})
    overlay.update(mean=stored["mean"], std=stored["std"])
    config.model = model
    if size := trained.config["model"].get("image_size"):
        if config.test_dataloader.dataset.size != size:
            raise ValueError(
                f"{trained.path} takes images of {size} pixels: "
                f"pass --cfg-options test_dataloader.dataset.size={size}"
            )
        config.model.image_size = size


def configure(config: Config, trained: Checkpoint | None) -> None:
    if "name" in config.model:
        follow_pretrained_config(config)
    if trained is None:
        classes = _configure_training(config)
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


def deployed(checkpoint: Checkpoint) -> tuple[nn.Module, Tensor]:
    trained = load_trained(checkpoint)
    network = trained.network
    if is_ensemble(network) and not head_of(network).settings.why_not_foldable:
        network = fold(network)
    return network, torch.randn(2, *trained.data_config["input_size"])


def export(checkpoint: Checkpoint, folder: Path) -> float:
    trained = load_trained(checkpoint)
    stock: Any = fold(trained.network) if is_ensemble(trained.network) else trained.network
    stock.to(memory_format=torch.contiguous_format)  # safetensors takes no other layout
    labels = {"label_names": trained.classes}
    save_for_hf(stock, folder, labels, safe_serialization=True, data_config=trained.data_config)
    loaded = load_exported(folder).network
    images = torch.randn(2, *trained.data_config["input_size"])
    difference = largest_difference(trained.network(images), loaded(images))
    if stock.pretrained_cfg["architecture"] in cifar_models.default_cfgs:  # stock timm lacks them
        difference = max(write_program(stock, images, folder), difference)
    return difference


def predictor(source: Checkpoint | Path, device: str) -> Predictor:
    trained = load_exported(source) if isinstance(source, Path) else load_trained(source)
    channels = trained.data_config["input_size"][0]
    if channels not in _MODES:
        raise NotImplementedError(f"the network takes {channels} channels, and a photo has 1 or 3")
    network, transform = trained.network.to(device), create_transform(**trained.data_config)

    @torch.no_grad()
    def predict(image: Image.Image) -> dict[str, Any]:
        logits = network(transform(image.convert(_MODES[channels]))[None].to(device))
        scores = logits[0].log_softmax(0).tolist()
        return {"log_scores": dict(zip(trained.classes, scores, strict=True))}

    return predict


def pictures(details: dict[str, Any]) -> dict[str, Figure]:
    calibration, axes = new_plot("confidence", "accuracy")
    axes.plot([0, 1], [0, 1], color="grey", linewidth=0.5)
    for name, arm in details.items():
        axes.plot(*arm["calibration"][1:], marker=".", label=name)
    axes.legend()

    wins = np.array(details["ensemble"]["wins"])[:, :_CLASSES_SHOWN]
    names = [name[:16] for name in details["ensemble"]["classes"][:_CLASSES_SHOWN]]
    winners, axes = new_plot("class", "member")
    shares = axes.imshow(wins / wins.sum(0).clip(min=1), vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(names)), names, rotation=90)
    axes.set_yticks(range(len(wins)))
    winners.colorbar(shares, label="share of the class's images")
    figures = {"Calibration": calibration, "Which member is surest of the right class": winners}

    if pairs := details["ensemble"].get("agreement"):  # not in every finished run that is reused
        figure, axes = new_plot("member", "member")
        figure.colorbar(axes.imshow(pairs, vmax=1), label="share of images given the same class")
        axes.locator_params(integer=True)
        figures["Member agreement"] = figure
    return figures
