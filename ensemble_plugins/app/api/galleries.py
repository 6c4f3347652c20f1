"""What the commands ``embed`` and ``index`` do."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace as changed
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_plugins.app.api.sources import open_model
from ensemble_plugins.app.gallery.catalogue import Catalogue
from ensemble_plugins.app.gallery.folder import exists, updating
from ensemble_plugins.app.gallery.model import store_model, stored_encoder
from ensemble_plugins.app.gallery.store import Settings, checked_files
from ensemble_plugins.app.gallery.update import Update
from ensemble_plugins.app.jobs.retrieval.embedding import Embedding
from ensemble_plugins.app.jobs.retrieval.encoder import Encoder
from ensemble_plugins.io.atomic import require_unused, staged
from ensemble_plugins.io.images import expand_images, require_folder

FORMAT_VERSION = 1
Keywords = Mapping[str, Any] | None


def _encoder(source: Path, model: str | None, model_kwargs: Keywords, device: str) -> Encoder:
    job, opened = open_model(source, model, None, model_kwargs, "retrieval")
    if job != "retrieval":
        raise ValueError(f"{source} is a {job} model: give one that was trained for retrieval")
    return Encoder(Embedding.of(opened), device)


def embed_folder(
    checkpoint: Path,
    image_dir: Path,
    out: Path,
    device: str,
    *,
    model: str | None = None,
    model_kwargs: Keywords = None,
) -> dict[str, Any]:
    """Write the arrays ``vectors`` and ``paths`` into one ``.npz`` file."""
    require_unused(out)
    require_folder(image_dir)
    skipped: list[str] = []
    images = expand_images([image_dir], skipped)
    vectors = _encoder(checkpoint, model, model_kwargs, device).embed(images, progress=True)
    names = [path.relative_to(image_dir).as_posix() for path in images]
    with staged(out) as scratch, scratch.open("wb") as file:
        np.savez(file, vectors=vectors, paths=names, format_version=FORMAT_VERSION)
    counts = {"images": len(vectors), "dimensions": vectors.shape[1]}
    return {**counts, **({"skipped": skipped} if skipped else {})}


def _with_model(settings: Settings, folder: Path, encoder: Encoder) -> Settings:
    """Return the settings with this model. The stored copy stays if it gives the same vectors."""
    with suppress(ValueError):  # a damaged copy is replaced
        stored, _ = stored_encoder(folder, settings, "cpu")
        if stored.embedding.gives_the_vectors_of(encoder.embedding):
            return changed(settings, threshold=encoder.embedding.threshold)
    new = store_model(folder, encoder)
    facts: dict[str, Any] = {"model": new.model, "width": new.width, "threshold": new.threshold}
    return changed(settings, stock_normalisation=False, **facts)


def update_index(
    checkpoint: Path,
    image_dir: Path,
    index_dir: Path,
    factory: str | None,
    device: str,
    *,
    prune: bool = False,
    replace: bool = False,
    classes: str | None = None,
    columns: str | None = None,
    images: Path | None = None,
    model: str | None = None,
    model_kwargs: Keywords = None,
) -> dict[str, Any]:
    """Add ``image_dir``, an image, a folder or a list, to the gallery in ``index_dir``.

    With ``prune``, all its other images are dropped. ``factory`` and ``classes`` default to what
    the gallery was made with. ``replace`` lets folders and lists overwrite any label.
    """
    catalogue = Catalogue(classes, columns, images)
    encoder = _encoder(checkpoint, model, model_kwargs, device)
    if not image_dir.is_file():
        require_folder(image_dir)
    root = str((image_dir if image_dir.is_dir() else image_dir.parent).resolve())
    with updating(index_dir) as store:
        is_new = not exists(index_dir)
        before = store_model(index_dir, encoder) if is_new else store.settings
        update = Update(store, before, replace=replace)
        if not is_new:
            update.settings = _with_model(update.settings, index_dir, encoder)
        settings = update.settings
        settings.factory = factory or settings.factory
        try:
            checked_files(index_dir, settings.index)
        except ValueError:
            settings.must_train = True
        if prune or settings.root is None or not Path(settings.root).is_dir():
            settings.root, catalogue.classes = root, classes or settings.classes
            settings.classes = None
        catalogue.add(update, [image_dir], follow_moves=True)
        if image_dir.is_dir() and settings.root == root:
            settings.classes = catalogue.classes or settings.classes or "top"
        if prune:
            update.prune()
        counts = update.commit(partial(encoder.embed, progress=True))
    return {**counts, **({"skipped": catalogue.skipped} if catalogue.skipped else {})}
