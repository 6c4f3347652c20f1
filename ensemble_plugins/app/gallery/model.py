"""The copy of its model that a gallery keeps, so that queries are embedded as its images were.

This module needs the command line's packages, so the others import it on use.
"""

from pathlib import Path

from PIL import Image

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.gallery.journal import write_files
from ensemble_plugins.app.gallery.store import Settings, checked_files
from ensemble_plugins.app.jobs.retrieval.checkpoints import with_stock_normalisation
from ensemble_plugins.app.jobs.retrieval.embedding import Embedding
from ensemble_plugins.app.jobs.retrieval.encoder import Encoder


def stored_encoder(folder: Path, settings: Settings, device: str) -> tuple[Encoder, bool]:
    """Return the gallery's model, and whether it ignores the normalisation that it trained with."""
    files = checked_files(folder, settings.model)
    if "model.pth" not in files:
        return Encoder(Embedding.of(min(files.values()).parent), device), False
    checkpoint = Checkpoint.read(files["model.pth"])  # as versions 1 and 2 kept it
    stock = with_stock_normalisation(checkpoint) if settings.stock_normalisation else None
    return Encoder(Embedding.of(stock or checkpoint), device), stock is not None


def store_model(folder: Path, encoder: Encoder) -> Settings:
    """Write the model into the folder, and return the settings of an empty gallery that uses it."""
    width = encoder.embed([Image.new("RGB", (32, 32), "grey")]).shape[1]
    files = write_files(folder, encoder.embedding.write)
    return Settings(files, width, encoder.embedding.threshold)
