"""Reading a gallery of format version 1 or 2, which is a manifest and a subfolder of arrays."""

import json
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ensemble_plugins.app.gallery.store import (
    SUBFOLDER,
    Files,
    Item,
    LabelSource,
    Settings,
    Step,
    Store,
    checked_files,
)
from ensemble_plugins.io.digests import file_digest

MANIFEST = "manifest.json"
# Those versions gave every index the inner product, which only these parts of a factory preserve.
_SOUND = re.compile(r"((Flat|IDMap2?|IVF\d+|SQ\w+|HNSW\d*|NSG\d*)(,|$))+")


def _top_folders(names: list[str]) -> dict[str, str]:
    """Return each image's top folder, unless those are splits. Version 1 stores no labels."""
    tops = {name: name.partition("/")[0] for name in names if "/" in name}
    if {top.lower() for top in tops.values()} & {"train", "training"}:
        return {}
    return {name: unicodedata.normalize("NFC", top.strip()) for name, top in tops.items()}


def _label_source(name: str, label: str | None) -> LabelSource:
    """Those versions do not say who gave a label, so one that is no folder's name is protected."""
    by_folder = label is None or f"/{label}/" in unicodedata.normalize("NFC", f"/{name}")
    return LabelSource.FOLDER if by_folder else LabelSource.HAND


def _items(manifest: dict[str, Any], vectors: np.ndarray) -> Iterator[Item]:
    for (name, digest), vector in zip(manifest["images"].items(), vectors, strict=True):
        path, label = os.path.join(manifest["root"], name), manifest["labels"].get(name)
        source = _label_source(name, label)
        yield Item(path, path, label, source, digest, vector.astype("<f4").tobytes())


class _Manifest(NamedTuple):
    settings: Settings
    items: Iterator[Item]
    files: Files
    kept: list[Path]
    """The manifests of the galleries that it kept."""


def _read(folder: Path, path: Path) -> _Manifest:
    damaged = ValueError(f"{path} is damaged: run `index` into a new folder")
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format_version"] == 1:
            manifest |= {"labels": _top_folders([*manifest["images"]]), "stock_normalisation": True}
        generation, factory, root = (manifest[key] for key in ("generation", "factory", "root"))
        model, index, arrays = (
            {f"{generation}/{name}": manifest["files"][name]}
            for name in ("model.pth", "index.faiss", "vectors.npy")
        )
        kept = [*manifest.get("kept", ())]
        texts = factory, root, *manifest["images"].values(), *manifest["labels"].values()
        is_sound = all(isinstance(text, str) for text in texts)
        is_sound &= all(map(SUBFOLDER.fullmatch, (generation, *kept)))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise damaged from None
    if not is_sound:
        raise damaged
    vectors = np.load(checked_files(folder, arrays)["vectors.npy"], "r", allow_pickle=False)
    if len(vectors) != len(manifest["images"]):
        raise damaged
    settings = Settings(
        model,
        vectors.shape[1],
        stock_normalisation=manifest.get("stock_normalisation", False),
        root=root,
        classes=manifest.get("classes", "top"),
        factory=factory,
        images=len(vectors),
        index={} if factory == "Flat" else index,
        added_since_training=manifest.get("added_since_training", 0),
        must_train=not _SOUND.fullmatch(factory),
    )
    manifests = [folder / name / MANIFEST for name in kept if (folder / name).is_dir()]
    return _Manifest(settings, _items(manifest, vectors), model | index | arrays, manifests)


def earlier_files(folder: Path) -> Files:
    """Return the files that the gallery's manifests list as its own."""
    _, _, files, kept = _read(folder, folder / MANIFEST)
    for path in kept:
        files |= _read(folder, path).files | {f"{path.parent.name}/{MANIFEST}": file_digest(path)}
    return files


def migrate(store: Store, *, with_kept: bool) -> None:
    """Fill an empty store from its folder, whose model and index stay where they are."""
    folder = store.folder
    store.settings, items, _, kept = _read(folder, folder / MANIFEST)
    store.insert(items)
    for path in kept if with_kept else ():
        earlier = _read(folder, path)
        store.keep(Step(earlier.settings, earlier.items, None))
