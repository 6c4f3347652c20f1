"""Looking at every image that a run will read, before it trains."""

import hashlib
from pathlib import Path
from typing import Any

from mmengine import Config, DefaultScope
from mmengine.registry import DATASETS

from ensemble_plugins.engine.config.editing import nested_dicts
from ensemble_plugins.io.digests import file_digest
from ensemble_plugins.io.inspection import inspect_images
from ensemble_plugins.io.progress import say


def _paths(dataset: Any) -> list[Path]:
    if hasattr(dataset, "image_paths"):
        return dataset.image_paths()
    if hasattr(dataset, "get_data_info"):  # mmdet's own, whose files may be on another back end
        names = (dataset.get_data_info(index).get("img_path") for index in range(len(dataset)))
        return [Path(name) for name in names if name and "://" not in name]
    return []


def _check_loaders(loaders: dict[str, Any]) -> tuple[str, list[str]]:
    digest, lines = hashlib.sha256(), []
    skipped: dict[str, None] = {}
    for name, loader in loaders.items():
        dataset = DATASETS.build(loader["dataset"])
        paths = _paths(dataset)
        digest.update(b"".join(facts.digest for facts in inspect_images(paths)))
        for node in nested_dicts(loader["dataset"]):
            listing = Path(node.get("data_root") or "", node.get("ann_file") or "")
            digest.update(bytes.fromhex(file_digest(listing) if listing.is_file() else ""))
        labels = getattr(dataset, "labels", None)
        classes = set(labels or getattr(dataset, "metainfo", {}).get("classes", ()))
        digest.update(repr((name, labels)).encode())
        lines.append(f"{name}: {len(paths) or len(dataset):,} images of {len(classes):,} classes")
        skipped |= dict.fromkeys(getattr(dataset, "skipped", ()))
    return digest.hexdigest(), [*lines, *skipped]


def check_data(config: Config, loaders: dict[str, Any]) -> str:
    """Print what each named loader reads, refuse a damaged image, and return a digest of it all."""
    # On every rank: they share the work, and none waits for another until its connection times out.
    with DefaultScope.overwrite_default_scope(config.get("default_scope", "mmengine")):
        digest, lines = _check_loaders(loaders)
    say("\n".join(lines))
    return digest
