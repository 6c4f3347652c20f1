"""An embedding model rebuilt from a checkpoint."""

import torch

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.runner.networks import without_sources
from ensemble_plugins.app.jobs.retrieval.model import TimmEmbedder
from ensemble_plugins.retrieval import BIEREmbedder
from ensemble_plugins.retrieval.network import PROBED


def load_embedder(checkpoint: Checkpoint) -> BIEREmbedder:
    """Load a bare state dict, which is how PML's trainers save the embedder."""
    weights = checkpoint.state_dict
    widths = [value.shape[1] for key, value in weights.items() if key.startswith("weights.")]
    embedder = BIEREmbedder(widths, weights["member_sizes"].tolist())
    checkpoint.load_into(embedder)
    return embedder.eval()


def has_probed_layouts(checkpoint: Checkpoint) -> bool:
    """Release 0.2 misread the blocks of a few backbones, and its models were trained on that."""
    return f"trunk.{PROBED}" in checkpoint.state_dict


def load_model(checkpoint: Checkpoint) -> TimmEmbedder:
    if checkpoint.job != "retrieval" or not checkpoint.config:
        raise ValueError(
            f"{checkpoint.path} cannot embed images: "
            "give a model that was trained for retrieval, or its trunk with --model"
        )
    trained = checkpoint.config["model"]
    settings = without_sources(trained)
    settings["preprocessing"] = checkpoint.normalisation
    del settings["type"]
    if settings.get("freeze_statistics") is None:  # as in its training, should that go on
        settings["freeze_statistics"] = trained.get("pretrained", True)
    settings["probe_layouts"] = has_probed_layouts(checkpoint)
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers stay as they were
        model = TimmEmbedder(**settings)
    checkpoint.load_into(model)
    return model.eval()


def with_stock_normalisation(checkpoint: Checkpoint) -> Checkpoint | None:
    """Return the checkpoint without the normalisation that its config set, if it set one."""
    model = checkpoint.config["model"]
    kwargs = dict(model.get("model_kwargs") or {})
    base, overlay = (kwargs.pop(key, None) for key in ("pretrained_cfg", "pretrained_cfg_overlay"))
    if not base and {"mean", "std"}.isdisjoint(overlay or ()):
        return None
    stock = Checkpoint(checkpoint.path, {"state_dict": checkpoint.state_dict})
    stock.config = {**checkpoint.config, "model": {**model, "model_kwargs": kwargs}}
    return stock
