"""An embedding model rebuilt from a checkpoint."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.data import image_batches
from ensemble_plugins.engine.networks import without_sources
from ensemble_plugins.retrieval.embedder import BIEREmbedder
from ensemble_plugins.retrieval.model import TimmEmbedder


def load_embedder(checkpoint: Checkpoint) -> BIEREmbedder:
    """Load a bare state dict, which is how PML's trainers save the embedder."""
    weights = checkpoint.state_dict
    widths = [value.shape[1] for key, value in weights.items() if key.startswith("weights.")]
    embedder = BIEREmbedder(widths, weights["member_sizes"].tolist())
    checkpoint.load_into(embedder)
    return embedder.eval()


def load_model(checkpoint: Checkpoint) -> TimmEmbedder:
    if checkpoint.job != "retrieval" or not checkpoint.config:
        raise ValueError(
            f"{checkpoint.path} cannot embed images: "
            "give the final.pth of `ensemble-plugins train` with a retrieval config"
        )
    settings = without_sources(checkpoint.config["model"])
    del settings["type"]
    model = TimmEmbedder(**settings)
    checkpoint.load_into(model)
    return model.eval()


def crop_share(checkpoint: Checkpoint) -> float:
    return checkpoint.config["test_dataloader"]["dataset"].get("crop_share", 1.0)


@torch.no_grad()
def embed_images(checkpoint: Checkpoint, paths: Sequence[Path], device: str) -> np.ndarray:
    model = load_model(checkpoint).to(device)
    network, scale = model.network(), model.data_preprocessor.scale
    batches = image_batches(paths, model.image_size, crop_share(checkpoint), "embed")
    return torch.cat([network(scale(images)).cpu() for images in batches]).numpy()
