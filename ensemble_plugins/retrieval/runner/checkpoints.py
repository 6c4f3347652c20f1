"""An embedding model rebuilt from a checkpoint."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.engine.data.images import image_transform
from ensemble_plugins.engine.runner.networks import without_sources
from ensemble_plugins.io.images import read_image, upright_rgb
from ensemble_plugins.io.parallel import in_threads
from ensemble_plugins.io.progress import track
from ensemble_plugins.retrieval.network.embedder import BIEREmbedder
from ensemble_plugins.retrieval.runner.model import TimmEmbedder

_BATCH_SIZE = 32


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
    trained = checkpoint.config["model"]
    settings = without_sources(trained)
    settings["preprocessing"] = checkpoint.normalisation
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
        self.transform, self.levels = image_transform(**checkpoint.resizing), checkpoint.levels
        self._running = threading.Lock()  # the trunk collects its maps with hooks on shared layers

    def _prepare(self, image: Path | Image.Image) -> torch.Tensor:
        read = read_image(image, self.levels) if isinstance(image, Path) else None
        return self.transform(read or upright_rgb(image, self.levels))  # type: ignore[arg-type]

    @torch.no_grad()
    def _embed_batch(self, images: Sequence[Path | Image.Image]) -> np.ndarray:
        inputs = self.scale(torch.stack([*in_threads(self._prepare, images)]))
        with self._running, torch.autocast(self.device.type, enabled=False):
            vectors = self.network(inputs).cpu().numpy()
        require_finite(vectors, self.path, images)
        return vectors

    def embed(self, images: Sequence[Path | Image.Image], *, progress: bool = False) -> np.ndarray:
        """Return a unit vector for each image file or PIL image."""
        starts = range(0, len(images), _BATCH_SIZE)
        steps = track(starts, "embed", len(starts)) if progress else starts
        return np.concatenate([self._embed_batch(images[i : i + _BATCH_SIZE]) for i in steps])
