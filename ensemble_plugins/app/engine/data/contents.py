"""The images behind a loader's settings, and leaving some of them out."""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.registry import DATASETS

from ensemble_plugins.app.engine.data.selection import class_of
from ensemble_plugins.app.engine.job import Loader
from ensemble_plugins.io.copies import are_copies
from ensemble_plugins.io.signatures import signatures_of


def image_paths(dataset: Any) -> list[Path]:
    """Return a built data set's images, or none if it does not say which they are."""
    if hasattr(dataset, "image_paths"):
        return dataset.image_paths()
    if hasattr(dataset, "get_data_info"):  # mmdet's own, whose files may be on another back end
        names = [dataset.get_data_info(index).get("img_path") for index in range(len(dataset))]
        if all(name and "://" not in name for name in names):
            return list(map(Path, names))
    return []


def listings(node: Any) -> Iterator[dict[str, Any]]:
    """Yield the data sets that list images, from inside any that repeat, join or mix them."""
    if isinstance(node, dict) and ("split" in node or node.get("ann_file")):
        yield node
    elif isinstance(node, dict | list | tuple):
        for item in node.values() if isinstance(node, dict) else node:
            yield from listings(item)


def build_listing(node: Mapping[str, Any]) -> Any:
    """A data set that does its work as it is built can offer ``images_only`` in its place."""
    if hasattr(kind := class_of(node), "images_only"):
        return kind.images_only(**{key: node[key] for key in node if key != "type"})
    return DATASETS.build({**node, "pipeline": []} if "pipeline" in node else node)


def _indices(given: Any, count: int) -> np.ndarray:
    """Return the rows of a data set that mmengine's ``indices`` chose, ``count`` of them."""
    if isinstance(given, list | tuple):
        return np.array(given)
    return np.arange(count) - count * ((given or 0) < 0)


class Contents:
    """Build it ``in_scope``. ``paths`` and ``signatures`` have a row for each image."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self.datasets = [build_listing(node) for node in listings(loader["dataset"])]
        self._own = [image_paths(dataset) for dataset in self.datasets]
        self.paths = [path for paths in self._own for path in paths]
        samples = [s for dataset in self.datasets for s in getattr(dataset, "samples", ())]
        self._samples = samples if len(samples) == len(self.paths) else []
        self.signatures = signatures_of(self.paths, [sample.label for sample in self._samples])

    @property
    def is_ours(self) -> bool:
        """mmdet's evaluators read whole annotation files, so only ours can score a subset."""
        return all("split" in node for node in listings(self.loader["dataset"]))

    def copies_of(self, signatures: np.ndarray, *, with_groups: bool = False) -> np.ndarray:
        """Return whether each image is among these or, ``with_groups``, in a group with one."""
        found = are_copies(self.signatures, signatures)
        if with_groups and (groups := [sample.group for sample in self._samples]):
            touched = {group for group, is_copy in zip(groups, found, strict=True) if is_copy}
            found |= np.array([bool(group) and group in touched for group in groups], bool)
        return found

    def without(self, unwanted: np.ndarray) -> Loader:
        """Return the loader's settings with the marked images left out."""
        loader, start = copy.deepcopy(self.loader), 0
        for node, paths in zip(listings(loader["dataset"]), self._own, strict=True):
            marked, start = unwanted[start : start + len(paths)], start + len(paths)
            if marked.any() and "split" in node:
                names = {str(paths[row]) for row in np.flatnonzero(marked)}
                node["leave_out"] = sorted(names.union(node.get("leave_out", ())))
            elif marked.any():
                node["indices"] = _indices(node.get("indices"), len(paths))[~marked].tolist()
        return loader
