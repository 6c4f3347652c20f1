"""Labelled images for the Runner: what classification and retrieval share."""

import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.model import BaseDataPreprocessor
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms

from ensemble_plugins.core.checks import check_choice, check_count
from ensemble_plugins.io.images import read_image
from ensemble_plugins.io.labels.samples import Sample

SPLITS = ("trainval", "train", "val", "test", "all")
Augment = str | Mapping[str, Any]


def image_transform(
    size: int, crop_share: float = 1.0, augment: Augment = "none", interpolation: str = "bicubic"
) -> Callable:
    """Return timm's transform from a picture to a ``(3, size, size)`` tensor of bytes.

    ``augment`` is a name, or the keywords of timm's ``create_transform`` for training.
    """
    from timm.data import create_transform, str_to_interp_mode  # which detection does without

    check_count("image size", size, 4096)
    shared = {"interpolation": interpolation, "normalize": False}
    if isinstance(augment, Mapping):
        if unread := sorted(augment.keys() & {"re_prob", "mean", "std", "normalize"}):
            raise ValueError(f"augment works on bytes, where {unread[0]} has no effect: remove it")
        return create_transform(size, is_training=True, **{**shared, **augment})
    *centre, to_bytes = create_transform(size, crop_pct=crop_share, **shared).transforms
    flip, mode = transforms.RandomHorizontalFlip(), str_to_interp_mode(interpolation)
    steps = {
        "none": centre,
        "flip": [*centre, flip],
        "shift": [*centre, transforms.RandomCrop(size, padding=size // 8), flip],
        "crop": [transforms.RandomResizedCrop(size, (0.4, 1.0), interpolation=mode), flip],
    }
    check_choice("augment", augment, steps)
    return transforms.Compose([*steps[augment], to_bytes])


class LabelledImages(Dataset):
    """Samples as ``inputs`` and ``data_samples``, the two things a Runner's model is given.

    ``bootstrap`` is a seed with which to draw as many samples again, with replacement.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        classes: Sequence[str],
        size: int,
        crop_share: float = 1.0,
        augment: Augment = "none",
        cache: bool = False,
        interpolation: str = "bicubic",
        bootstrap: int | None = None,
    ) -> None:
        if bootstrap is not None:
            samples = random.Random(bootstrap).choices(samples, k=len(samples))
        index = {name: number for number, name in enumerate(classes)}
        if unknown := [sample for sample in samples if sample.label not in index]:
            raise ValueError(
                f"{unknown[0].path} has the class {unknown[0].label!r}, which the training "
                "images lack: correct its name, or add training images of it"
            )
        self.samples = samples
        self.labels = [index[sample.label] for sample in samples]
        self.metainfo = {"classes": list(classes)}
        self.size, self.crop_share, self.augment = size, crop_share, augment
        self.transform = image_transform(size, crop_share, augment, interpolation)
        self.cache: dict[int, Tensor] | None = {} if cache else None
        if cache and augment != "none":
            raise ValueError(f"cache=True would freeze augment={augment!r}: set cache=False")

    def __len__(self) -> int:
        return len(self.samples)

    def image_paths(self) -> list[Path]:
        return [sample.path for sample in self.samples]

    def inputs(self, index: int) -> Tensor:
        if self.cache is not None and index in self.cache:
            return self.cache[index]
        image = self.transform(read_image(self.samples[index].path))
        if self.cache is not None:
            self.cache[index] = image
        return image

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self.samples[index]
        facts = {"label": self.labels[index], "index": index, "path": str(sample.path)}
        facts |= {"query": sample.query, "gallery": sample.gallery}
        return {"inputs": self.inputs(index), "data_samples": facts}


class Normalise(BaseDataPreprocessor):
    """Moves a batch to the device, and scales images of bytes as a timm model expects."""

    mean: Tensor
    std: Tensor

    def __init__(self, pretrained_cfg: dict[str, Any]) -> None:
        super().__init__()
        for name in ("mean", "std"):
            values = 255 * torch.tensor(pretrained_cfg[name])[:, None, None]
            self.register_buffer(name, values, persistent=False)

    def scale(self, images: Tensor) -> Tensor:
        scaled = (images.to(self.mean.device) - self.mean) / self.std
        return scaled.contiguous(memory_format=torch.channels_last)

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        data = self.cast_data(data)
        if data["inputs"].dtype == torch.uint8:
            return {**data, "inputs": self.scale(data["inputs"])}
        return data


def write_digits(folder_of: Callable[[int, int], Path]) -> None:
    """Save scikit-learn's handwritten digits, each in ``folder_of(its number, its digit)``."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (image, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = folder_of(number, int(digit))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((image * 255 / 16).astype(np.uint8)).save(folder / f"{number:04d}.png")
