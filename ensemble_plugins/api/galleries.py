"""What the commands ``embed`` and ``index`` do."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.io.atomic import require_unused, staged
from ensemble_plugins.io.digests import file_digest
from ensemble_plugins.io.images import expand_images, require_folder
from ensemble_plugins.retrieval.runner.checkpoints import with_stock_normalisation
from ensemble_plugins.retrieval.runner.embedding import Embedding
from ensemble_plugins.retrieval.runner.encoder import Encoder
from ensemble_plugins.retrieval.search.catalogue import is_listing, read_catalogue
from ensemble_plugins.retrieval.search.store import MODEL, Manifest, updating
from ensemble_plugins.retrieval.search.update import Update

FORMAT_VERSION = 1


def embed_folder(checkpoint: Path, image_dir: Path, out: Path, device: str) -> dict[str, int]:
    """Write the arrays ``vectors`` and ``paths`` into one ``.npz`` file."""
    require_unused(out)
    require_folder(image_dir)
    images = expand_images([image_dir])
    encoder = Encoder(Embedding.of(Checkpoint.read(checkpoint)), device)
    vectors = encoder.embed(images, progress=True)
    names = [path.relative_to(image_dir).as_posix() for path in images]
    with staged(out) as scratch, scratch.open("wb") as file:
        np.savez(file, vectors=vectors, paths=names, format_version=FORMAT_VERSION)
    return {"images": len(vectors), "dimensions": vectors.shape[1]}


def update_index(
    checkpoint: Path,
    image_dir: Path,
    index_dir: Path,
    factory: str | None,
    device: str,
    *,
    add: bool = False,
    classes: str | None = None,
) -> dict[str, Any]:
    """Make ``index_dir`` the index of ``image_dir``, a folder or a list of paths and labels.

    With ``add``, the images that it holds stay. ``factory`` and ``classes`` default to what the
    index was made with, and for a new one to ``"Flat"`` and ``"top"``.
    """
    model_digest = file_digest(checkpoint) if checkpoint.is_file() else ""
    trained = Checkpoint.read(checkpoint)
    embed = partial(Encoder(Embedding.of(trained), device).embed, progress=True)
    if not image_dir.is_file():
        require_folder(image_dir)
    with updating(index_dir) as old:
        if old and old.files.get(MODEL) == model_digest and not with_stock_normalisation(trained):
            old = replace(old, stock_normalisation=False)  # it makes no difference to this model
        factory = factory or (old.factory if old else "Flat")
        if add and old:
            update = Update(
                index_dir, old, replace(old, factory=factory, stock_normalisation=False)
            )
            update.add([image_dir], classes=classes)
        else:
            classes = classes or (old and old.classes) or "top"
            root = image_dir if image_dir.is_dir() else image_dir.parent
            by_folders = None if is_listing(image_dir) else classes
            start = Manifest(factory, str(root.resolve()), classes=by_folders)
            update = Update(index_dir, old, start)
            for path, label in read_catalogue(image_dir, classes, update.skipped).items():
                name = path.relative_to(root) if path.is_relative_to(root) else path.absolute()
                update.put(name.as_posix(), path, label)
        return update.commit(checkpoint, model_digest, embed)
