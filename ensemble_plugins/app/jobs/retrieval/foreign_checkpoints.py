"""Describing the trunk and the embedder of a user's own loop as a model of ours."""

from typing import Any

import torch
from mmengine import Config
from torch import Tensor

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.checkpoints.own_model import OwnModel
from ensemble_plugins.app.engine.config.editing import overridden
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.engine.config.stored import with_config
from ensemble_plugins.app.jobs.retrieval.checkpoints import load_embedder
from ensemble_plugins.app.jobs.retrieval.embedding import Embedding, build_trunk
from ensemble_plugins.app.jobs.retrieval.gem import average_pooling, only_averages
from ensemble_plugins.core.sizes import as_size
from ensemble_plugins.io.formats import EMBEDDING
from ensemble_plugins.io.progress import say
from ensemble_plugins.io.weight_names import below, has_word, is_gem_power
from ensemble_plugins.retrieval.network import PROBED

_RECIPE = "retrieval/bier_resnet18"


def _embedder(
    own: OwnModel, layers: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor], tuple[int, ...]]:
    """Return the embedder's entry in the description, its weights, and its inputs' widths."""
    match [name.removesuffix("member_sizes") for name in layers if name.endswith("member_sizes")]:
        case [prefix]:
            if rest := [name for name in layers if not name.startswith(prefix)]:
                own.refuse(rest, "a BIEREmbedder must be the only layer after the network")
            weights = below(own.others, prefix)
            bier = load_embedder(Checkpoint(own.path, weights))
            return {"bier": {"in_features": bier.widths, "sizes": bier.sizes}}, weights, bier.widths
    if not (weights := own.linear_in(layers)):
        return {}, {}, ()
    if "bias" not in weights:  # as a margin loss has none
        say(
            f"{own.path}: {min(layers)} is taken to be a projection. If it is a loss's, pass "
            f"--model-kwargs ignore=[{min(layers)}]"
        )
    outputs, inputs = weights["weight"].shape
    linear = {"in_features": inputs, "out_features": outputs, "bias": "bias" in weights}
    return {"linear": linear}, weights, (inputs,)


def _add_gem(
    own: OwnModel, powers: dict[str, Tensor], structure: dict[str, Any], images: Tensor
) -> dict[str, Tensor]:
    """Put GeM in the place of the network's average pooling, and return its weights."""
    (name, power), *others = powers.items()
    structure["model_kwargs"] = {k: v for k, v in own.kwargs.items() if k != "global_pool"}
    backbone = build_trunk(structure, as_size(*images.shape[2:])).eval()
    if others or structure["depths"] is not None or not (layer := average_pooling(backbone)):
        own.refuse(
            powers, "GeM can only replace the one average pooling of a convolutional network"
        )
    replaced_it = name == f"{own.prefix}{layer.removesuffix('pool')}p"
    if not (replaced_it or only_averages(backbone, images)):
        own.refuse(powers, "the file does not say whether the layers of its head ran before GeM")
    if power.numel() not in (1, backbone.num_features) or not (power > 0).all():
        own.refuse(powers, "GeM has one positive power, or one for each channel")
    structure["gem"] = {"layer": layer, "powers": power.numel()}
    return {f"{layer}.p": power.reshape(-1, 1, 1)}


def _scales(name: str, value: Tensor) -> bool:
    """Whether it is a factor on the similarities, which leaves a unit vector as it is."""
    return value.numel() == 1 and has_word(name, "temp(erature)?|logit scale")


def from_own_model(own: OwnModel) -> Checkpoint:
    """Return a trunk, alone or with its embedder, as a checkpoint that ``Embedding`` opens."""
    images = own.data_config
    channels, *sides = images["input_size"]
    size = as_size(*sides)
    if channels != 3:
        raise ValueError(f"an embedder must take colour images, unlike {own.path}")
    after = {name: value for name, value in own.after().items() if not _scales(name, value)}
    powers = {name: after.pop(name) for name in list(after) if is_gem_power(name)}
    embedder, weights, widths = _embedder(own, after)
    structure = {"name": own.name, "model_kwargs": own.kwargs, **embedder}
    structure["dropped_blocks"] = own.notes.get("dropped_blocks", 0)
    # A MultiDepthTrunk notes its settings in its state dict. Without them, the defaults apply.
    structure["depths"] = own.notes.get("depths", len(widths) if len(widths) > 1 else None)
    structure["pooling"] = own.notes.get("pooling", "auto")
    probed = {f"trunk.{PROBED}": value for key, value in own.others.items() if key.endswith(PROBED)}
    structure["probe_layouts"] = bool(probed)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        noise = torch.randn(1, 3, *sides, generator=torch.Generator().manual_seed(0))
        pooling = _add_gem(own, powers, structure, noise) if powers else {}
        features = build_trunk(structure, size).eval()(noise)
    # PML's examples put a ReLU before the linear layer, and others put dropout there.
    if "linear" in structure and any(map(own.follows_another, after)) and features.min() < 0:
        own.refuse(after, "the file does not say whether dropout or an activation comes first")
    if widths and features.shape[1] != sum(widths):
        raise ValueError(
            f"the embedder in {own.path} takes {sum(widths):,} features, and {own.name} gives "
            f"{features.shape[1]:,}: for a MultiDepthTrunk, pass --model-kwargs depths=N"
        )
    trunk = "trunk." if structure["depths"] is None else "trunk.backbone."
    state = {trunk + key: value for key, value in (own.weights | pooling).items()} | probed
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
    if "bier" not in structure or "gem" in structure or kwargs.pop("num_classes"):
        raise ValueError(
            f"`merge` takes a trunk with no classifier or GeM of its own, and a BIEREmbedder, "
            f"unlike {checkpoint.path}: use ensemble_plugins.average in Python"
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
        **{key: structure[key] for key in ("probe_layouts", "dropped_blocks")},
        "sizes": list(structure["bier"]["sizes"]),
        "preprocessing": embedding.normalisation,
    }
    state = checkpoint.state_dict
    if is_plain:
        state = {key.replace("trunk.", "trunk.backbone.", 1): value for key, value in state.items()}
    return with_config(checkpoint, config, state, preprocessing=embedding.normalisation)
