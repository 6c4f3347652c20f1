"""Describing a checkpoint of timm's ``train.py``, or a bare state dict, as one of ours."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from mmengine import Config
from timm.utils import natural_key

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.checkpoints.own_model import OwnModel
from ensemble_plugins.app.engine.config.editing import overridden
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.engine.config.stored import with_config
from ensemble_plugins.app.engine.runner.networks import without_sources
from ensemble_plugins.app.jobs.classification.checkpoints import load_trained
from ensemble_plugins.app.jobs.classification.model import follow_pretrained_config
from ensemble_plugins.classification import extract_branch
from ensemble_plugins.classification.ensemble import KEYWORDS, is_ensemble
from ensemble_plugins.classification.host import PREFIX
from ensemble_plugins.core.averaging import State
from ensemble_plugins.core.sizes import as_size
from ensemble_plugins.io.formats import weights_of
from ensemble_plugins.io.progress import say
from ensemble_plugins.io.weight_names import below, is_gem_power

_RECIPE = "classification/distilled_resnet18"


def _optimiser(args: dict[str, Any]) -> dict[str, Any]:
    """Return the optimiser that trained the model, as far as torch has it."""
    settings = {"lr": args.get("lr") or 0.01, "weight_decay": args.get("weight_decay", 0.0)}
    if args.get("opt", "sgd") in ("sgd", "momentum", "nesterov"):
        return {"type": "SGD", "momentum": 0.9, **settings}
    return {"type": "AdamW", **settings}


def _from_timm(checkpoint: Checkpoint, config: Config | None, classes: Sequence[str]) -> Checkpoint:
    trained = load_trained(checkpoint)
    args = getattr(checkpoint.content.get("args"), "__dict__", {})
    network, images = trained.network, trained.data_config
    if is_ensemble(network):
        network = extract_branch(network)
    channels, height, width = images["input_size"]
    size = as_size(height, width)
    if classes and channels != 3:
        raise ValueError(
            f"{checkpoint.path} takes images of {channels} x {height} x {width}, and `merge` reads "
            "colour images: use ensemble_plugins.average in Python"
        )
    if config is None:
        config = load_config(_RECIPE)
        config.optim_wrapper = {"type": "OptimWrapper", "optimizer": _optimiser(dict(args))}
    kwargs = {
        k: v for k, v in without_sources(dict(args))["model_kwargs"].items() if k not in KEYWORDS
    }
    kwargs |= {"global_pool": args.get("gp"), "in_chans": channels}
    scaling = {key: list(images[key]) for key in ("mean", "std")}
    model = {"name": args.get("model", checkpoint.content["arch"]).removeprefix(PREFIX)}
    model |= {"num_classes": network.num_classes, "image_size": size, "pretrained": False}
    dataset = {
        "size": size,
        "crop_share": images["crop_pct"],
        "interpolation": images["interpolation"],
    }
    loaders = {f"{stage}_dataloader": {"dataset": dataset} for stage in ("train", "test")}
    config = overridden(config, {"model": {**model, "ensemble": None}, **loaders})
    config.model.model_kwargs = {**kwargs, "pretrained_cfg_overlay": scaling}
    if args.get("class_map") and classes and not checkpoint.classes:
        raise ValueError(
            f"{checkpoint.path} was trained with --class-map, and does not store the order of its "
            "classes: give that file as --labels"
        )
    # timm orders the classes by the names of their innermost folders.
    names = sorted(classes, key=lambda name: natural_key(name.split("/")[-1]))
    names = trained.classes if checkpoint.classes or not names else names
    preprocessing = {**scaling, "crop_mode": images["crop_mode"]}
    return _ours(checkpoint, config, network.state_dict(), names, preprocessing=preprocessing)


def _from_state_dict(checkpoint: Checkpoint, config: Config, classes: Sequence[str]) -> Checkpoint:
    size, model = config.test_dataloader.dataset.size, without_sources(config.model)
    own = OwnModel.read(checkpoint, model["name"], {**model["model_kwargs"], "img_size": size})
    if after := own.after():
        own.refuse(after, "a config describes the network alone, so pass --model in its place")
    if (weight := own.weights.get(f"{own.classifier}.weight")) is None:
        raise ValueError(f"{checkpoint.path} is not a {model['name']}: set model.name")
    wrapped = below(weights_of(checkpoint.content), f"{own.prefix}ensemble.")
    state = own.weights | {f"ensemble.{key}": value for key, value in wrapped.items()}
    facts = {"num_classes": len(weight), "image_size": size, "pretrained": False}
    scaling = {key: list(own.data_config[key]) for key in ("mean", "std")}
    config = overridden(config, {"model": facts})
    if not wrapped:
        config.model.ensemble = None
    follow_pretrained_config(config)
    names = checkpoint.classes or classes or [*map(str, range(len(weight)))]
    return _ours(checkpoint, config, state, names, preprocessing=scaling)


def _ours(
    checkpoint: Checkpoint, config: Config, state: State, classes: Sequence[str], **meta: Any
) -> Checkpoint:
    if len(classes) != config.model.num_classes:
        raise ValueError(
            f"{checkpoint.path} has {config.model.num_classes} classes and the data "
            f"{len(classes)}: give the data that it was trained on"
        )
    weights = {f"network.{key}": value for key, value in state.items()}
    return with_config(checkpoint, config, weights, dataset_meta={"classes": list(classes)}, **meta)


def from_own_model(own: OwnModel) -> Checkpoint:
    """Return the stock model in a state dict, laid out as timm's ``train.py`` would save it."""
    parts = {part for key in own.others for part in key.split(".")}
    if own.notes.get("why_not_foldable") or ("branches" in parts and "gate" not in parts):
        reason = own.notes.get("why_not_foldable") or "save one branch, from extract_branch"
        raise ValueError(f"{own.path} is no stock {own.name}: {reason}")
    after = own.after()
    if powers := [key for key in after if is_gem_power(key)]:
        own.refuse(
            powers, "a stock classifier has no GeM pooling, though `embed` and `index` use it"
        )
    weights, layer = dict(own.weights), own.linear_in(after)
    if layer and own.kwargs["num_classes"]:
        own.refuse(after, f"it has two classifiers, since the network has its {own.classifier}")
    if not layer and not own.kwargs["num_classes"]:
        rest = f" ({min(own.others)} serves only its training)" if own.others else ""
        raise ValueError(f"{own.path} has no classifier{rest}: without --labels it is an embedder")
    if late := [key for key in after if own.follows_another(key)]:
        say(f"{own.path}: whatever precedes {max(late)} is taken to be dropout or pooling")
    if layer:
        layer.setdefault("bias", layer["weight"].new_zeros(len(layer["weight"])))
        weights |= {f"{own.classifier}.{kind}": value for kind, value in layer.items()}
    last = weights[f"{own.classifier}.weight"]
    kwargs = {k: v for k, v in own.kwargs.items() if k not in ("num_classes", "in_chans")}
    pooling = kwargs.pop("global_pool", None)
    args = Namespace(num_classes=len(last), gp=pooling, model_kwargs=kwargs, **own.data_config)
    return Checkpoint(own.path, {"arch": own.name, "args": args, "state_dict": weights})


def import_checkpoint(
    checkpoint: Checkpoint, config: Config | None, classes: Sequence[str]
) -> Checkpoint:
    if "arch" in checkpoint.content:
        return _from_timm(checkpoint, config, classes)
    if config is None:
        raise ValueError(f"{checkpoint.path} does not say which model it belongs to: pass --model")
    return _from_state_dict(checkpoint, config, classes)
