"""An embedding model rebuilt from a checkpoint."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.data import image_transform
from ensemble_plugins.engine.networks import without_sources
from ensemble_plugins.io.images import read_image
from ensemble_plugins.io.progress import track
from ensemble_plugins.retrieval.model import TimmEmbedder
from ensemble_plugins.retrieval.network.embedder import BIEREmbedder

_BATCH_SIZE = 32


def load_embedder(checkpoint: Checkpoint) -> BIEREmbedder:
    """Load a bare state dict, which is how PML's trainers save the embedder."""
    weights = checkpoint.state_dict
    widths = [value.shape[1] for key, value in weights.items() if key.startswith("weights.")]
    embedder = BIEREmbedder(widths, weights["member_sizes"].tolist())
    checkpoint.load_into(embedder)
    return embedder.eval()


def preprocessing_of(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """Return the stored normalisation. Without one, the backbone's config has it."""
    return checkpoint.meta.get("preprocessing") or checkpoint.config["model"].get("preprocessing")


def load_model(checkpoint: Checkpoint) -> TimmEmbedder:
    if checkpoint.job != "retrieval" or not checkpoint.config:
        raise ValueError(
            f"{checkpoint.path} cannot embed images: "
            "give the final.pth of `ensemble-plugins train` with a retrieval config"
        )
    trained = checkpoint.config["model"]
    settings = without_sources(trained)
    settings["preprocessing"] = preprocessing_of(checkpoint)
    del settings["type"]
    if settings.get("freeze_statistics") is None:  # as in its training, should that go on
        settings["freeze_statistics"] = trained.get("pretrained", True)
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


def resizing_of(checkpoint: Checkpoint) -> tuple[float, str]:
    """Return the ``crop_share`` and the ``interpolation`` of the checkpoint's test images."""
    tested = checkpoint.config["test_dataloader"]["dataset"]
    return tested.get("crop_share", 1.0), tested.get("interpolation", "bicubic")


def require_finite(vectors: np.ndarray, model: Path, images: Sequence[Path | Image.Image]) -> None:
    broken = np.flatnonzero(~np.isfinite(vectors).all(1))
    if len(broken):
        image = images[broken[0]]
        raise ValueError(
            f"{model} gives NaN or infinity for {image if isinstance(image, Path) else 'an image'}"
            ": its training diverged, so train again at a lower rate"
        )


class Encoder:
    """A checkpoint's network behind the preprocessing of its test. Threads may share one."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        model = load_model(checkpoint).to(device)
        self.path, self.device = checkpoint.path, torch.device(device)
        self.network, self.scale = model.network(), model.data_preprocessor.scale
        crop_share, interpolation = resizing_of(checkpoint)
        self.transform = image_transform(model.image_size, crop_share, interpolation=interpolation)
        self._running = threading.Lock()  # the trunk collects its maps with hooks on shared layers

    @torch.no_grad()
    def _embed_batch(self, images: Sequence[Path | Image.Image]) -> np.ndarray:
        pictures = (read_image(image) if isinstance(image, Path) else image for image in images)
        inputs = self.scale(torch.stack([self.transform(picture) for picture in pictures]))
        with self._running, torch.autocast(self.device.type, enabled=False):
            vectors = self.network(inputs).cpu().numpy()
        require_finite(vectors, self.path, images)
        return vectors

    def embed(self, images: Sequence[Path | Image.Image], *, progress: bool = False) -> np.ndarray:
        """Return a unit vector for each image file, or upright RGB image."""
        starts = range(0, len(images), _BATCH_SIZE)
        steps = track(starts, "embed", len(starts)) if progress else starts
        return np.concatenate([self._embed_batch(images[i : i + _BATCH_SIZE]) for i in steps])


def embed_images(checkpoint: Checkpoint, paths: Sequence[Path], device: str) -> np.ndarray:
    return Encoder(checkpoint, device).embed([Path(path) for path in paths], progress=True)
