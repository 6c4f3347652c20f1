"""Looking at every image that a run will read, before it trains."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmengine import Config
from mmengine.registry import DATASETS

from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.app.engine.data.contents import build_listing, image_paths, listings
from ensemble_plugins.app.engine.data.selection import in_scope
from ensemble_plugins.io.digests import file_digest
from ensemble_plugins.io.inspection import inspect_images
from ensemble_plugins.io.progress import say


class Digests(NamedTuple):
    images: str = ""
    records: str = ""
    """Of the labels or boxes, as they were read. Empty if a data set hides them."""


def _content(paths: list[Path]) -> bytes:
    return b"".join(facts.digest for facts in inspect_images(paths))


def _records(dataset: Any) -> bytes:
    """Return a digest of all that a data set has read, but for the labelled images themselves."""
    digest = hashlib.sha256(repr(getattr(dataset, "metainfo", {}).get("classes")).encode())
    digest.update(_content(getattr(dataset, "unlabelled", [])))
    if hasattr(dataset, "samples"):
        digest.update(repr([(s.label, s.query, s.gallery) for s in dataset.samples]).encode())
        digest.update("\n".join(s.camera for s in dataset.samples if s.camera).encode())
    for index in range(len(dataset)) if hasattr(dataset, "get_data_info") else ():
        record = {k: v for k, v in dataset.get_data_info(index).items() if k != "img_path"}
        plain = json.dumps(record, default=lambda value: repr(np.asarray(value).tolist()))
        digest.update(plain.encode())
    return digest.digest()


def _check_loaders(loaders: dict[str, Any]) -> tuple[Digests, list[str]]:
    images, records, lines = hashlib.sha256(), [], []
    skipped: dict[str, None] = {}
    for name, loader in loaders.items():
        dataset = DATASETS.build(loader["dataset"])
        images.update(_content(paths := image_paths(dataset)))
        for node in nested_dicts(loader["dataset"]):
            listing = Path(node.get("data_root") or "", node.get("ann_file") or "")
            images.update(bytes.fromhex(file_digest(listing) if listing.is_file() else ""))
        has_several = getattr(dataset, "multi_label", False)
        labels = None if has_several else getattr(dataset, "labels", None)
        classes = set(labels or getattr(dataset, "metainfo", {}).get("classes", ()))
        images.update(repr((name, labels)).encode())
        inner = [dataset] if paths else [*map(build_listing, listings(loader["dataset"]))]
        records += [_records(each) if image_paths(each) else b"" for each in inner] or [b""]
        hidden = [] if paths else [path for each in inner for path in image_paths(each)]
        if hidden := hidden + getattr(dataset, "backgrounds", []):
            records.append(_content(hidden))
        held = f"of {len(classes):,} classes"
        if has_several:
            none = sum(not sample.labels for sample in dataset.samples)
            held = f"with any of {len(classes):,} labels" + f", {none:,} with none" * bool(none)
        lines.append(f"{name}: {len(paths) or len(dataset):,} images {held}")
        skipped |= dict.fromkeys(getattr(dataset, "skipped", ()))
    read = hashlib.sha256(b"".join(records)).hexdigest() if all(records) else ""
    return Digests(images.hexdigest(), read), [*lines, *skipped]


def check_data(config: Config, loaders: dict[str, Any]) -> Digests:
    """Print what each named loader reads, refuse a damaged image, and return digests of it all."""
    # On every rank: they share the work, and none waits for another until its connection times out.
    with in_scope(config):
        digests, lines = _check_loaders(loaders)
    say("\n".join(lines))
    return digests
