"""What the commands ``embed``, ``index``, ``restore`` and ``search`` do."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_plugins.core.checks import check_count
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.io.atomic import require_unused, staged
from ensemble_plugins.io.images import expand_images, require_folder
from ensemble_plugins.retrieval.data.catalogue import is_listing, read_catalogue
from ensemble_plugins.retrieval.search.gallery import Gallery
from ensemble_plugins.retrieval.search.store import MODEL, Manifest, digest, restore_index, updating
from ensemble_plugins.retrieval.search.update import Update
from ensemble_plugins.retrieval.trained import Encoder, embed_images, with_stock_normalisation

__all__ = ["embed_folder", "restore_index", "search_index", "update_index"]

FORMAT_VERSION = 1


def embed_folder(checkpoint: Path, image_dir: Path, out: Path, device: str) -> dict[str, int]:
    """Write the arrays ``vectors`` and ``paths`` into one ``.npz`` file."""
    require_unused(out)
    require_folder(image_dir)
    images = expand_images([image_dir])
    vectors = embed_images(Checkpoint.read(checkpoint), images, device)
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
    model_digest = digest(checkpoint) if checkpoint.is_file() else ""
    trained = Checkpoint.read(checkpoint)
    embed = partial(Encoder(trained, device).embed, progress=True)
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


def search_index(
    index_dir: Path, paths: Sequence[Path], k: int, params: str, device: str
) -> Iterator[dict[str, Any]]:
    """Yield each image's at most ``k`` nearest gallery images, with their cosines and labels."""
    check_count("-k", k)
    yield from Gallery(index_dir, device=device, params=params).search(paths, k, progress=True)
