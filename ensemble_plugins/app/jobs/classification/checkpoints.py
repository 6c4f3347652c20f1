"""A classifier rebuilt from a checkpoint of ours or of timm's ``train.py``, or from an export."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from timm.data import resolve_data_config
from torch import nn

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.runner.networks import create_network, without_sources
from ensemble_plugins.app.jobs.classification.model import TimmClassifier
from ensemble_plugins.app.jobs.classification.multi_label import UNFITTED
from ensemble_plugins.classification import fold
from ensemble_plugins.classification.ensemble import (
    classifier_layers,
    ensemble_weights,
    is_ensemble,
)
from ensemble_plugins.core.sizes import height_and_width
from ensemble_plugins.io.formats import weights_of


@dataclass
class Trained:
    network: Any
    classes: list[str]
    data_config: dict[str, Any]
    """The preprocessing, in timm's terms."""
    thresholds: list[float] | None = None
    """Each label's, if the outputs are sigmoids."""


def thresholds_of(checkpoint: Checkpoint, classes: list[str]) -> list[float] | None:
    fitted = checkpoint.meta.get("calibration", {}).get("thresholds", {})
    return [fitted.get(name, UNFITTED) for name in classes] if checkpoint.multi_label else None


def _without_teachers(keywords: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    """Return keywords of ``wrap`` that keep the projections, and open no teacher."""
    if not keywords.get("teachers"):
        return keywords
    last = re.compile(r"ensemble\.projections\.\d+\.bias$")
    widths = [len(value) for key, value in weights.items() if last.search(key)]
    return {**keywords, "teachers": None, "teacher_widths": widths}


def load_model(checkpoint: Checkpoint) -> TimmClassifier:
    settings = without_sources(checkpoint.config["model"])
    del settings["type"]
    if settings.get("ensemble"):
        settings["ensemble"] = _without_teachers(settings["ensemble"], checkpoint.state_dict)
    settings.setdefault("image_size", checkpoint.resizing["size"])
    if stored := checkpoint.normalisation:
        settings["model_kwargs"].setdefault("pretrained_cfg_overlay", {}).update(stored)
    if checkpoint.multi_label:
        settings |= {
            "multi_label": True,
            "thresholds": thresholds_of(checkpoint, checkpoint.classes),
        }
    model = TimmClassifier(**settings)
    checkpoint.load_into(model)
    return model.eval()


def _from_runner(checkpoint: Checkpoint) -> Trained:
    network, images = load_model(checkpoint).network, checkpoint.resizing
    args: dict[str, Any] = {"input_size": (3, *height_and_width(images["size"]))}
    args |= {"crop_pct": images["crop_share"], "crop_mode": images.get("crop_mode", "center")}
    args |= {"interpolation": images["interpolation"], **checkpoint.normalisation}
    return Trained(network, checkpoint.classes, resolve_data_config(args, model=network))


def _from_timm(checkpoint: Checkpoint) -> Trained:
    content = checkpoint.content
    args = getattr(content.get("args"), "__dict__", {})
    channels = args.get("in_chans") or (args.get("input_size") or [None])[0]
    kwargs = {"num_classes": args.get("num_classes"), "in_chans": channels}
    kwargs |= {"global_pool": args.get("gp"), **without_sources(args)["model_kwargs"]}
    size = tuple(args["input_size"][1:]) if args.get("input_size") else args.get("img_size")
    suffix = "_ema" if "state_dict_ema" in content else ""  # what train.py ranks checkpoints by
    weights = weights_of(content)
    if task_state := content.get(f"task_state{suffix}"):
        weights = {**ensemble_weights(task_state), **weights}
    kwargs = _without_teachers(kwargs, weights)
    network = create_network(args.get("model", content["arch"]), False, image_size=size, **kwargs)
    checkpoint.load_into(network, weights)
    # train.py stores no names, so they are numbers unless the user gave some.
    classes = checkpoint.classes or [str(number) for number in range(network.num_classes)]
    is_binary = (network.num_classes, len(classes)) == (1, 2) and not checkpoint.multi_label
    if len(classes) != network.num_classes and not is_binary:
        raise ValueError(
            f"{checkpoint.path} has {network.num_classes:,} classes, and --labels names "
            f"{len(classes):,}: list each class on a line of its own, in the order of training"
        )
    return Trained(network, classes, resolve_data_config(args, model=network))


def _with_two_outputs(trained: Trained) -> Trained:
    """Give a classifier of one logit a first logit of 0. Their softmax is that logit's sigmoid."""
    if trained.network.num_classes != 1 or trained.thresholds:
        return trained
    network: Any = fold(trained.network) if is_ensemble(trained.network) else trained.network
    layer: Any
    for layer in classifier_layers(network):
        for name, value in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(torch.cat([torch.zeros_like(value), value])))
        setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", 2)
    network.num_classes, classes = 2, trained.classes
    if len(classes) == 1:
        classes = ["0", "1"] if classes == ["0"] else [f"not {classes[0]}", classes[0]]
    return Trained(network, classes, trained.data_config)


def load_exported(folder: Path) -> Trained:
    """Load an export from its safetensors alone. timm would also try files that are pickled."""
    try:
        network = timm.create_model(f"local-dir:{folder}").eval()
        network.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
        thresholds = json.loads((folder / "config.json").read_bytes()).get("thresholds")
    except Exception as error:  # timm, json and safetensors each have their own
        raise ValueError(f"cannot open the export {folder} ({error}): export again") from error
    classes = network.pretrained_cfg["label_names"]
    return _with_two_outputs(
        Trained(network, classes, resolve_data_config(model=network), thresholds)
    )


def load_trained(checkpoint: Checkpoint) -> Trained:
    trained = _from_runner(checkpoint) if checkpoint.config else _from_timm(checkpoint)
    trained.network.eval()
    return _with_two_outputs(
        replace(trained, thresholds=thresholds_of(checkpoint, trained.classes))
    )
