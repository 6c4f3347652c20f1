"""Classification, as the engine sees it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from timm.data import create_transform
from timm.models._hub import save_for_hf
from torch import Tensor, nn

from ensemble_plugins.classification import cifar_models
from ensemble_plugins.classification import merging as merging
from ensemble_plugins.classification.configuration import configure as configure
from ensemble_plugins.classification.folding import fold
from ensemble_plugins.classification.head import head_of, is_ensemble
from ensemble_plugins.classification.trained import load_exported, load_trained
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.data import write_digits
from ensemble_plugins.engine.export import largest_difference, write_program
from ensemble_plugins.engine.records import Predictor
from ensemble_plugins.engine.report import new_plot

METRIC = "accuracy"
_DEMO_TRAINING_IMAGES = 300
_CLASSES_SHOWN = 30
_MODES = {1: "L", 3: "RGB"}


def write_demo_data(folder: Path) -> None:
    def place(number: int, digit: int) -> Path:
        return folder / ("train" if number < _DEMO_TRAINING_IMAGES else "test") / str(digit)

    write_digits(place)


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
