"""From one generation of a gallery to the next, embedding only bytes that it has not seen."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ensemble_plugins.io.digests import file_digest
from ensemble_plugins.io.images import file_identity, require_images
from ensemble_plugins.retrieval.search import store
from ensemble_plugins.retrieval.search.catalogue import (
    Catalogue,
    images_of,
    is_listing,
    read_catalogue,
)
from ensemble_plugins.retrieval.search.index import build_index, refill_index
from ensemble_plugins.retrieval.search.store import INDEX, MANIFEST, MODEL, Manifest

Embed = Callable[[Sequence[Path]], np.ndarray]


class Update:
    """The images that the next generation will hold. Make it inside ``store.updating``.

    It starts with those of ``start``, which is ``old`` unless the gallery is being replaced.
    """

    def __init__(self, index_dir: Path, old: Manifest | None, start: Manifest) -> None:
        self.index_dir, self.old, self.start = index_dir, old, start
        self.root = Path(start.root)
        self.images, self.labels = dict(start.images), dict(start.labels)
        self.skipped: list[str] = []

    def _names(self, path: Path) -> list[str]:
        """Return the names that the file may have in the gallery. The first is for a new one."""
        direct, real = Path(os.path.abspath(path)), path.resolve()
        ways = path.parent.resolve() / path.name, direct, real
        # A class's folder may be a link that leads out of the root.
        inside = [way for way in (direct, *ways) if way.is_relative_to(self.root)]
        return [*(way.relative_to(self.root).as_posix() for way in inside), *map(str, ways)]

    def _name(self, path: Path) -> str:
        names = self._names(path)
        return next((name for name in names if name in self.images), names[0])

    def put(self, name: str, path: Path, label: str | None) -> None:
        """Add or replace an image. One that has a label keeps it, unless it is given another."""
        self.images[name] = file_digest(path)
        if label is not None:
            self.labels[name] = label

    def _catalogues(self, sources: Sequence[Path], classes: str | None) -> list[Catalogue]:
        """Read the sources. What lies below the root is labelled by its place there."""
        reading = classes or self.start.classes or "top"
        by_place: dict[object, str | None] | None = None
        catalogues = []
        for source in sources:
            below_root = not Path(self._names(source)[0]).is_absolute()
            if is_listing(source) or not (below_root and self.start.classes):
                catalogues.append(read_catalogue(source, reading, self.skipped))
                continue
            paths = images_of(source, self.skipped)
            if by_place is None:
                found = read_catalogue(self.root, reading, [])
                by_place = {file_identity(path): label for path, label in found.items()}
            catalogues.append({path: by_place.get(file_identity(path)) for path in paths})
        return catalogues

    def add(
        self,
        sources: Sequence[Path],
        labels: Sequence[str | None] | None = None,
        classes: str | None = None,
    ) -> None:
        """Add images, folders and lists. ``labels`` has one for all the images of each source."""
        if labels is None:
            catalogues = self._catalogues(sources, classes)
        else:
            pairs = zip(sources, labels, strict=True)
            catalogues = [dict.fromkeys(images_of(s, self.skipped), label) for s, label in pairs]
        for catalogue in catalogues:
            for path, label in catalogue.items():
                self.put(self._name(path), path, label)

    def remove(self, paths: Sequence[Path]) -> None:
        """Drop images, or all below a folder. They need no longer be on disk."""
        doomed: set[str] = set()
        for path in paths:
            names = self._names(path) + [path.as_posix()] * bool(path.parts)
            found = [name for name in names if name in self.images][:1]
            if not found:
                folders = tuple(os.path.join(self.root / name, "") for name in names)
                found = [n for n in self.images if str(self.root / n).startswith(folders)]
            if not found:
                raise ValueError(f"{path} is not in the gallery, so nothing was removed")
            doomed.update(found)
        for name in doomed:
            del self.images[name]
            self.labels.pop(name, None)

    def _vectors(
        self, images: dict[str, str], embed: Embed, same_model: Manifest | None
    ) -> tuple[np.ndarray, int]:
        """Return the images' vectors, and how many images had to be embedded."""
        blocks, rows = [], {}
        if same_model:
            blocks.append(same_model.vectors(self.index_dir))
            rows = {digest: row for row, digest in enumerate(same_model.images.values())}
        new = [name for name, digest in images.items() if digest not in rows]
        if new:
            paths = [self.root / name for name in new]
            require_images(paths, self.index_dir / MANIFEST)
            rows |= {images[name]: row for row, name in enumerate(new, sum(map(len, blocks)))}
            blocks.append(embed(paths))
        vectors = np.concatenate(blocks)[[rows[digest] for digest in images.values()]]
        if not np.isfinite(vectors).all():
            raise ValueError(f"{self.index_dir} holds NaN or infinity: index with another model")
        return vectors, len(new)

    def commit(self, model: Path, model_digest: str, embed: Embed) -> dict[str, Any]:
        """Write the gallery, whose vectors ``embed`` makes with the checkpoint ``model``."""
        old, factory = self.old, self.start.factory
        embedding = model_digest, self.start.stock_normalisation
        same_model = old if old and old.embedding == embedding else None
        before = same_model.images if same_model else {}
        # What is unchanged keeps its order, so that new images are new rows at the end.
        staying = {name: image for name, image in before.items() if self.images.get(name) == image}
        images = staying | self.images
        vectors, embedded = self._vectors(images, embed, same_model)

        index, added = None, embedded
        if same_model and same_model.factory == factory:
            added += same_model.added_since_training
            if not embedded or 2 * added <= len(images):
                with suppress(ValueError):  # a damaged index is built again
                    stored = same_model.file(self.index_dir, INDEX)
                    index = refill_index(stored, vectors, len(staying))
        if index is None:
            index, added = build_index(vectors, factory), 0
        new = replace(
            self.start,
            images=images,
            labels=self.labels,
            files={MODEL: model_digest},
            added_since_training=added,
        )
        store.commit(self.index_dir, old, new, model, vectors, index)
        removed = len(old.images.keys() - images.keys()) if old else 0
        counts = {"images": len(images), "embedded": embedded, "removed": removed}
        return {**counts, "factory": factory, **({"skipped": self.skipped} if self.skipped else {})}
