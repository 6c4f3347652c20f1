"""Classification, as the engine sees it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from matplotlib.figure import Figure
from mmengine import Config
from mmengine.dist import get_world_size
from mmengine.registry import DATASETS
from timm.data import create_transform
from timm.models._hub import save_for_hf
from torch import Tensor, nn

from ensemble_plugins.classification import cifar_models
from ensemble_plugins.classification.folding import fold
from ensemble_plugins.classification.head import head_of, is_ensemble
from ensemble_plugins.classification.trained import load_trained
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.data import write_digits
from ensemble_plugins.engine.export import largest_difference, write_program
from ensemble_plugins.engine.report import new_plot
from ensemble_plugins.io.images import read_image
from ensemble_plugins.io.progress import track

METRIC = "accuracy"
_DEMO_TRAINING_IMAGES = 300
_CLASSES_SHOWN = 30


def write_demo_data(folder: Path) -> None:
    def place(number: int, digit: int) -> Path:
        return folder / ("train" if number < _DEMO_TRAINING_IMAGES else "test") / str(digit)

    write_digits(place)


def configure(config: Config, trained: Checkpoint | None) -> None:
    if trained is None:
        loader = config.train_dataloader
        dataset = DATASETS.build(loader.dataset)
        classes = dataset.metainfo["classes"]
        # drop_last would leave a very small data set with no batch at all.
        loader.batch_size = min(loader.batch_size, max(1, len(dataset) // get_world_size()))
    elif classes := trained.classes:
        config.test_dataloader.dataset.classes = classes
        config.model.pretrained = False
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
    loaded = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    images = torch.randn(2, *trained.data_config["input_size"])
    difference = largest_difference(trained.network(images), loaded(images))
    if stock.pretrained_cfg["architecture"] in cifar_models.default_cfgs:  # stock timm lacks them
        difference = max(write_program(stock, images, folder), difference)
    return difference


@torch.no_grad()
def predict(checkpoint: Checkpoint, paths: Sequence[Path], device: str) -> Iterator[dict[str, Any]]:
    trained = load_trained(checkpoint)
    network, transform = trained.network.to(device), create_transform(**trained.data_config)
    mode = "L" if trained.data_config["input_size"][0] == 1 else "RGB"
    for path in track(paths, "predict", len(paths)):
        logits = network(transform(read_image(path).convert(mode))[None].to(device))
        score, index = logits[0].softmax(0).max(0)
        yield {"path": str(path), "label": trained.classes[index], "score": score.item()}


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
