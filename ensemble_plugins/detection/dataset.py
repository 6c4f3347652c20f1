"""The base of our detection data sets: mmdet's, with images read as a person sees them."""

from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from mmdet.datasets import BaseDetDataset

from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.engine.data import SPLITS
from ensemble_plugins.io.images import read_image

T = TypeVar("T")


def with_image(results: dict[str, Any], rgb: np.ndarray) -> dict[str, Any]:
    """Return ``results`` as mmdet's loading step leaves them."""
    shape = rgb.shape[:2]
    return {**results, "img": rgb[..., ::-1].copy(), "img_shape": shape, "ori_shape": shape}


def load_image(results: dict[str, Any]) -> dict[str, Any]:
    """Do the work of ``LoadImageFromFile``, whose decoder fills a truncated image with grey."""
    return with_image(results, np.asarray(read_image(Path(results["img_path"]))))


def with_our_loader(pipeline: list[Any]) -> list[Any]:
    """Swap the loading step at run time, so that the config stays one that stock mmdet reads."""
    return [
        load_image
        if isinstance(step, dict) and step["type"].endswith("LoadImageFromFile")
        else step
        for step in pipeline
    ]


class SplitDataset(BaseDetDataset):
    """A data set that finds its own files under ``data_root``, for one of the four splits."""

    def __init__(
        self, data_root: str, split: str, pipeline: list[Any] | None = None, **kwargs: Any
    ) -> None:
        check_choice("split", split, SPLITS)
        self.split = split
        super().__init__(data_root=data_root, pipeline=with_our_loader(pipeline or []), **kwargs)

    def image_paths(self) -> list[Path]:
        return [Path(self.get_data_info(index)["img_path"]) for index in range(len(self))]


def cut_split(images: list[T], split: str) -> list[T]:
    """Return every tenth image for ``"val"``, the others for ``"train"``, and otherwise all."""
    if split not in ("train", "val"):
        return images
    return [image for index, image in enumerate(images) if (index % 10 == 0) == (split == "val")]
