"""A gallery on disk: generations that never change, and a manifest that names the current one."""

import io
import json
import re
import shutil
import unicodedata
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ensemble_plugins.io.atomic import staged, write_json
from ensemble_plugins.io.digests import file_digest

FORMAT_VERSION = 2
MANIFEST, _LOCK = "manifest.json", ".lock"
MODEL, VECTORS, INDEX = "model.pth", "vectors.npy", "index.faiss"
_GENERATION = re.compile("[0-9a-f]{32}")
_MOST_KEPT = 3


def _labels_of_version_1(names: list[str]) -> dict[str, str]:
    """Return each image's top folder, unless those are splits. Version 1 stores no labels."""
    tops = {name: name.partition("/")[0] for name in names if "/" in name}
    if {top.lower() for top in tops.values()} & {"train", "training"}:
        return {}
    return {name: unicodedata.normalize("NFC", top.strip()) for name, top in tops.items()}


@dataclass(frozen=True)
class Manifest:
    """Replacing this one file is what commits an update."""

    factory: str
    root: str
    images: dict[str, str] = field(default_factory=dict)
    """Each image's name and the digest of its bytes, in the order of the rows.

    A name is a path below ``root``, or else an absolute one.
    """
    labels: dict[str, str] = field(default_factory=dict)
    """By name, for the images that have one."""
    classes: str | None = "top"
    """Which folders of ``root`` are classes. ``None`` if a list gave the labels."""
    added_since_training: int = 0
    """How many vectors the faiss index took after it was trained."""
    stock_normalisation: bool = False
    """Whether the vectors ignore a normalisation that the config set, as those of version 1 do."""
    generation: str = ""
    files: dict[str, str] = field(default_factory=dict)
    """The digest of each file of the generation."""
    kept: dict[str, int] = field(default_factory=dict)
    """The generations that can be restored, the next one last, with their numbers of images."""

    @classmethod
    def read(cls, index_dir: Path) -> "Manifest":
        path = index_dir / MANIFEST
        if not path.is_file():
            raise FileNotFoundError(f"no index in {index_dir}: make one with `index`")
        try:
            content = json.loads(path.read_bytes())
            version = content.pop("format_version")
            if version == 1:
                content["labels"] = _labels_of_version_1(list(content["images"]))
                content["stock_normalisation"] = True
            if version in (1, FORMAT_VERSION):
                return cls(**content)._checked()
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ValueError(f"{path} is damaged: run `index` into a new folder") from None
        raise ValueError(
            f"{path} has format version {version!r} and this release reads up to version "
            f"{FORMAT_VERSION}: upgrade ensemble-plugins"
        )

    def _checked(self) -> "Manifest":
        tables = self.images, self.labels, self.files
        texts = self.factory, self.root, *(text for table in tables for text in table.values())
        if not (
            all(isinstance(text, str) for text in texts)
            and all(isinstance(n, int) for n in (self.added_since_training, *self.kept.values()))
            and all(map(_GENERATION.fullmatch, (self.generation, *self.kept)))
        ):
            raise ValueError
        return self

    @property
    def embedding(self) -> tuple[str | None, bool]:
        """What made the vectors. They can be compared only where this is equal."""
        return self.files.get(MODEL), self.stock_normalisation

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **vars(self)})

    def file(self, index_dir: Path, name: str) -> Path:
        path = index_dir / self.generation / name
        if not path.is_file() or file_digest(path) != self.files.get(name):
            raise ValueError(f"{path} is missing or damaged: run `index` into a new folder")
        return path

    def vectors(self, index_dir: Path) -> np.ndarray:
        """Map the vectors into memory, where they outlive their file."""
        vectors = np.load(self.file(index_dir, VECTORS), mmap_mode="r", allow_pickle=False)
        if len(vectors) != len(self.images):
            raise ValueError(f"{index_dir / MANIFEST} is damaged: run `index` into a new folder")
        return np.asarray(vectors)


def _is_ours(path: Path) -> bool:
    return path.is_dir() and bool(_GENERATION.fullmatch(path.name) or path.match(".partial-*"))


def _current(index_dir: Path) -> Manifest | None:
    if (index_dir / MANIFEST).exists():
        return Manifest.read(index_dir)
    for path in index_dir.iterdir():  # an interrupted first run leaves only files of ours
        if not (_is_ours(path) or path.name.startswith(".")):
            raise FileExistsError(f"{index_dir} holds other files than an index: name a new folder")
    return None


@contextmanager
def updating(index_dir: Path) -> Iterator[Manifest | None]:
    """Keep other writers waiting, and yield the manifest if there is one. Readers never wait."""
    index_dir.mkdir(parents=True, exist_ok=True)
    with FileLock(index_dir / _LOCK):
        old = _current(index_dir)
        try:
            yield old
        finally:
            now = _current(index_dir)
            needed = {now.generation, *now.kept} if now else set()
            for path in index_dir.iterdir():
                if _is_ours(path) and path.name not in needed:
                    shutil.rmtree(path, ignore_errors=True)  # Windows keeps what a reader mapped


def _restorable(index_dir: Path, manifest: Manifest) -> dict[str, int]:
    return {name: count for name, count in manifest.kept.items() if (index_dir / name).is_dir()}


def commit(
    index_dir: Path,
    old: Manifest | None,
    new: Manifest,
    model: Path,
    vectors: np.ndarray,
    index: np.ndarray,
) -> None:
    """Write a generation and make it current. If it lacks most of ``old``, keep that and warn.

    ``new.files`` has the digest of the model that made the vectors. ``index`` is serialised.
    """
    generation = uuid.uuid4().hex
    with staged(index_dir / generation) as scratch:
        scratch.mkdir()
        shutil.copyfile(model, scratch / MODEL)
        np.save(buffer := io.BytesIO(), vectors)  # NumPy's own writer hides why a write failed
        (scratch / VECTORS).write_bytes(buffer.getbuffer())
        (scratch / INDEX).write_bytes(index.data)
        files = {path.name: file_digest(path) for path in sorted(scratch.iterdir())}
        if files[MODEL] != new.files[MODEL]:
            raise ValueError(f"{model} changed while the images were embedded: run `index` again")
    kept, staying = _restorable(index_dir, old) if old else {}, set(new.images.values())
    # By content: a folder that was only moved loses nothing, and new photos under old names do.
    before = list(old.images.values()) if old else []
    dropped = sum(image not in staying for image in before)
    drops_most = 2 * dropped > len(before)
    if old and drops_most:
        old.write(index_dir / old.generation)
        if len(kept) >= _MOST_KEPT:
            del kept[min(kept, key=kept.__getitem__)]
        kept[old.generation] = len(before)
    replace(new, generation=generation, files=files, kept=kept).write(index_dir)
    if drops_most:
        warnings.warn(
            f"This update dropped {dropped:,} of the {len(before):,} images in {index_dir}. "
            f"`ensemble-plugins restore {index_dir}` brings them back, and `index --add` adds "
            "images without dropping any",
            stacklevel=1,
        )


def restore_index(index_dir: Path) -> dict[str, Any]:
    """Go back to the gallery before the last update that dropped most images.

    The current gallery is kept in its place, so restoring goes round all that are kept.
    """
    Manifest.read(index_dir)  # before a mistyped folder is made
    with updating(index_dir):
        current = Manifest.read(index_dir)
        kept = _restorable(index_dir, current)
        if not kept:
            raise ValueError(
                f"{index_dir} has no earlier gallery: "
                "one is kept only when an update drops over half of the images"
            )
        earlier = Manifest.read(index_dir / kept.popitem()[0])
        for name in (MODEL, VECTORS, INDEX):
            earlier.file(index_dir, name)
        current.write(index_dir / current.generation)
        replace(earlier, kept={current.generation: len(current.images), **kept}).write(index_dir)
    return {"images": len(earlier.images), "replaced": len(current.images), "root": earlier.root}
