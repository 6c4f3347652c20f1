"""Describing the trunk and the embedder of a user's own loop as a model of ours."""

from typing import Any

import torch
from mmengine import Config

from ensemble_plugins.core.sizes import as_size
from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.engine.checkpoints.own_model import OwnModel
from ensemble_plugins.engine.config.editing import overridden
from ensemble_plugins.engine.config.loading import load_config
from ensemble_plugins.engine.config.stored import described
from ensemble_plugins.io.formats import EMBEDDING, below
from ensemble_plugins.retrieval.network.trunk import PROBED
from ensemble_plugins.retrieval.runner.checkpoints import load_embedder
from ensemble_plugins.retrieval.runner.embedding import Embedding, build_trunk

_RECIPE = "retrieval/bier_resnet18"


def _embedder(own: OwnModel) -> tuple[dict[str, Any], dict[str, torch.Tensor], tuple[int, ...]]:
    """Return the embedder's entry in the description, its weights, and its inputs' widths."""
    match [*own.layers_after()]:
        case [name] if name.endswith("member_sizes"):
            weights = below(own.others, name.removesuffix("member_sizes"))
            bier = load_embedder(Checkpoint(own.path, weights))
            return {"bier": {"in_features": bier.widths, "sizes": bier.sizes}}, weights, bier.widths
    if not (weights := own.linear_after()):
        return {}, {}, ()
    outputs, inputs = weights["weight"].shape
    linear = {"in_features": inputs, "out_features": outputs, "bias": "bias" in weights}
    return {"linear": linear}, weights, (inputs,)


def from_own_model(own: OwnModel) -> Checkpoint:
    """Return a trunk, alone or with its embedder, as a checkpoint that ``Embedding`` opens."""
    images = own.data_config
    channels, *sides = images["input_size"]
    size = as_size(*sides)
    if channels != 3:
        raise ValueError(f"an embedder must take colour images, unlike {own.path}")
    embedder, weights, widths = _embedder(own)
    structure = {"name": own.name, "model_kwargs": own.kwargs, "dropped_blocks": 0, **embedder}
    # A MultiDepthTrunk notes its settings in its state dict. Without them, the defaults apply.
    structure["depths"] = own.notes.get("depths", len(widths) if len(widths) > 1 else None)
    structure["pooling"] = own.notes.get("pooling", "auto")
    probed = {f"trunk.{PROBED}": value for key, value in own.others.items() if key.endswith(PROBED)}
    structure["probe_layouts"] = bool(probed)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        features = build_trunk(structure, size).eval()(torch.zeros(1, 3, *sides))
    if widths and features.shape[1] != sum(widths):
        raise ValueError(
            f"the embedder in {own.path} takes {sum(widths):,} features, and {own.name} gives "
            f"{features.shape[1]:,}: for a MultiDepthTrunk, pass --model-kwargs depths=N"
        )
    trunk = "trunk." if structure["depths"] is None else "trunk.backbone."
    state = {trunk + key: value for key, value in own.weights.items()} | probed
    state |= {f"embedder.{key}": value for key, value in weights.items()}
    resizing = {"size": size, "crop_share": images["crop_pct"], "crop_mode": images["crop_mode"]}
    description = {
        "structure": structure,
        "resizing": {**resizing, "interpolation": images["interpolation"]},
        "normalisation": {key: list(images[key]) for key in ("mean", "std")},
    }
    return Checkpoint(own.path, {EMBEDDING: description, "state_dict": state})


def as_trained(checkpoint: Checkpoint, config: Config | None) -> Checkpoint:
    """Return what ``from_own_model`` gave as a checkpoint of a recipe, so that it merges."""
    embedding = Embedding.of(checkpoint)
    structure: Any = embedding.structure
    kwargs = dict(structure["model_kwargs"])
    if "bier" not in structure or kwargs.pop("num_classes"):
        raise ValueError(
            f"`merge` takes a trunk without a classifier and a BIEREmbedder, unlike "
            f"{checkpoint.path}: use ensemble_plugins.average in Python"
        )
    is_plain = structure["depths"] is None
    loaders = {f"{s}_dataloader": {"dataset": embedding.resizing} for s in ("train", "test")}
    config = overridden(config or load_config(_RECIPE), {**loaders, "choose": None})
    config.model = {
        "type": "TimmEmbedder",
        "name": structure["name"],
        "model_kwargs": kwargs,
        "pretrained": False,
        "freeze_statistics": True,
        "num_classes": 2,  # which its loss does not read
        "image_size": embedding.resizing["size"],
        # A BIEREmbedder ignores its input's length, so one stock depth is the plain network.
        "depths": 1 if is_plain else structure["depths"],
        "pooling": "stock" if is_plain else structure["pooling"],
        "probe_layouts": structure["probe_layouts"],
        "sizes": list(structure["bier"]["sizes"]),
        "preprocessing": embedding.normalisation,
    }
    state = checkpoint.state_dict
    if is_plain:
        state = {key.replace("trunk.", "trunk.backbone.", 1): value for key, value in state.items()}
    return described(checkpoint, config, state, preprocessing=embedding.normalisation)
