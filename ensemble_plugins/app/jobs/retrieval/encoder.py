"""From image files and pictures to their vectors."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ensemble_plugins.app.engine.data.images import Normalise, image_transform
from ensemble_plugins.app.jobs.retrieval.embedding import Embedding
from ensemble_plugins.io.images import read_image, upright_rgb
from ensemble_plugins.io.parallel import in_threads
from ensemble_plugins.io.progress import track

_BATCH_SIZE = 32


class Encoder:
    """An embedding's network behind the preprocessing of its test. Threads may share one."""

    def __init__(self, embedding: Embedding, device: str) -> None:
        self.embedding, self.device = embedding, torch.device(device)
        self.network = embedding.network.to(device)
        self.scale = Normalise(embedding.normalisation).to(device).scale
        self.transform = image_transform(**embedding.resizing)
        self._running = threading.Lock()  # the trunk collects its maps with hooks on shared layers

    def _prepare(self, image: Path | Image.Image) -> torch.Tensor:
        levels = self.embedding.levels
        return self.transform(
            read_image(image, levels) if isinstance(image, Path) else upright_rgb(image, levels)
        )

    @torch.no_grad()
    def _embed_batch(self, images: Sequence[Path | Image.Image]) -> np.ndarray:
        inputs = self.scale(torch.stack([*in_threads(self._prepare, images)]))
        with self._running, torch.autocast(self.device.type, enabled=False):
            vectors = self.network(inputs).cpu().numpy()
        for row in np.flatnonzero(~np.isfinite(vectors).all(1)).tolist():
            name = images[row] if isinstance(images[row], Path) else "an image"
            raise ValueError(
                f"{self.embedding.path} gives NaN or infinity for {name}: "
                "its training diverged, so train again at a lower rate"
            )
        return vectors

    def embed(self, images: Sequence[Path | Image.Image], *, progress: bool = False) -> np.ndarray:
        """Return a unit vector for each image file or PIL image."""
        starts = range(0, len(images), _BATCH_SIZE)
        steps = track(starts, "embed", len(starts)) if progress else starts
        return np.concatenate([self._embed_batch(images[i : i + _BATCH_SIZE]) for i in steps])
