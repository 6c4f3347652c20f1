"""Labelled images for the Runner: what classification and retrieval share."""

import random
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import barrier, get_dist_info
from mmengine.model import BaseDataPreprocessor
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info
from torchvision import transforms

from ensemble_plugins.app.engine.data.transforms import Augment, image_steps
from ensemble_plugins.core.sizes import Size
from ensemble_plugins.io.images import Levels, check_levels, read_image
from ensemble_plugins.io.labels.samples import Sample
from ensemble_plugins.io.parallel import in_threads
from ensemble_plugins.io.resized import current_copies

_SHARED_AT_ONCE = 1024


def image_transform(
    size: Size,
    crop_share: float = 1.0,
    augment: Augment = "none",
    interpolation: str = "bicubic",
    crop_mode: str = "center",
) -> Callable:
    """Return timm's transform from a picture to a ``(3, height, width)`` tensor of bytes.

    ``augment`` is a name, or the keywords of timm's ``create_transform`` for training.
    """
    return transforms.Compose(image_steps(size, crop_share, augment, interpolation, crop_mode)[:2])


def _ticks(sample: Sample, index: dict[str, int]) -> Sequence[int]:
    row = array("b", bytes(len(index)))
    for name in sample.names:
        row[index[name]] = 1
    return row


class LabelledImages(Dataset):
    """Samples as ``inputs`` and ``data_samples``, the two things a Runner's model is given.

    ``labels`` has a class number for each image or, if ``multi_label``, a row of 0 and 1.
    ``bootstrap`` is a seed with which to draw as many samples again, with replacement.
    docs/formats.md explains ``crop_mode`` and ``levels``.
    """

    crop_mode = "center"
    levels: Levels = None
    ids: Mapping[Path, int] | None = None

    def __init__(
        self,
        samples: Sequence[Sample],
        classes: Sequence[str],
        size: Size,
        crop_share: float = 1.0,
        augment: Augment = "none",
        cache: bool = False,
        interpolation: str = "bicubic",
        bootstrap: int | None = None,
        crop_mode: str = "center",
        levels: Levels = None,
    ) -> None:
        check_levels(levels)
        if bootstrap is not None:
            samples = random.Random(bootstrap).choices(samples, k=len(samples))
        index = {name: number for number, name in enumerate(classes)}
        if unknown := [(s.path, name) for s in samples for name in s.names if name not in index]:
            raise ValueError(
                f"{unknown[0][0]} has the class {unknown[0][1]!r}, which the training "
                "images lack: correct its name, or add training images of it"
            )
        self.samples = samples
        self.multi_label = any(sample.labels is not None for sample in samples)
        self.labels: list[Any] = [
            _ticks(sample, index) if self.multi_label else index[sample.label] for sample in samples
        ]
        cameras = sorted({sample.camera for sample in samples} - {""})
        self._cameras = {name: number for number, name in enumerate(cameras)}
        self.metainfo = {"classes": list(classes)}
        self.size, self.crop_share, self.augment = size, crop_share, augment
        self.crop_mode, self.levels, self._copies = crop_mode, levels, current_copies()
        self._steps = image_steps(size, crop_share, augment, interpolation, crop_mode)
        self._plain = image_steps(size, crop_share, "none", interpolation, crop_mode)
        self._recipes = [repr((s.resize, s.least_side, levels)) for s in (self._steps, self._plain)]
        self.transform = transforms.Compose(self._steps[:2])
        self.cache: dict[int, Tensor] | None = {} if cache else None
        if cache and augment != "none":
            raise ValueError(f"cache=True would freeze augment={augment!r}: set cache=False")

    def __len__(self) -> int:
        return len(self.samples)

    def add_teaching(self, paths: Sequence[Path], ids: Mapping[Path, int] | None) -> None:
        """Append unlabelled images, and give each sample the id by which the teachers know it."""
        self.ids = ids
        self.samples = [*self.samples, *(Sample(path, "") for path in paths)]
        label = array("b", [-1] * len(self.metainfo["classes"])) if self.multi_label else -1
        self.labels += [label] * len(paths)

    def image_paths(self) -> list[Path]:
        return [sample.path for sample in self.samples]

    @property
    def is_in_memory(self) -> bool:
        return self.cache is not None and len(self.cache) == len(self)

    def _read(self, index: int, plain: bool = False) -> Tensor:
        path, steps = self.samples[index].path, self._plain if plain else self._steps

        def make() -> Image.Image:
            return steps.resize(read_image(path, self.levels, steps.least_side))

        copies = self._copies
        return steps.finish(copies.get(path, self._recipes[plain], make) if copies else make())

    def inputs(self, index: int) -> Tensor:
        if self.cache is None or get_worker_info():  # workers share the copies on disk instead
            return self._read(index)
        if index not in self.cache:
            self.cache[index] = self._read(index)
        return self.cache[index]

    def unaugmented(self, indices: Iterable[int]) -> Iterator[Tensor]:
        """Yield these images as a test sees them, decoded on all cores.

        Every rank must call this. Each decodes its share, and reads the others' copies.
        """
        (rank, ranks), wanted = get_dist_info(), list(indices)
        for start in range(0, len(wanted), _SHARED_AT_ONCE):
            chunk = wanted[start : start + _SHARED_AT_ONCE]
            if ranks > 1 and self._copies:
                deque(in_threads(partial(self._read, plain=True), chunk[rank::ranks]), maxlen=0)
                barrier()
            yield from in_threads(partial(self._read, plain=True), chunk)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample, label = self.samples[index], self.labels[index]
        label = torch.tensor(label, dtype=torch.float32) if self.multi_label else label
        facts = {"label": label, "index": index, "path": str(sample.path)}
        facts |= {"query": sample.query, "gallery": sample.gallery}
        facts["camera"] = self._cameras.get(sample.camera, -1 - index)  # or else one of its own
        if self.ids is not None:  # an image that joins for the last epochs is no longer taught
            facts["id"] = self.ids.get(sample.path, 0)
        return {"inputs": self.inputs(index), "data_samples": facts}


class Normalise(BaseDataPreprocessor):
    """Moves a batch to the device, and scales images of bytes as a timm model expects."""

    mean: Tensor
    std: Tensor

    def __init__(self, pretrained_cfg: Mapping[str, Any]) -> None:
        super().__init__()
        for name in ("mean", "std"):
            values = 255 * torch.tensor(pretrained_cfg[name])[:, None, None]
            self.register_buffer(name, values, persistent=False)

    def scale(self, images: Tensor) -> Tensor:
        images = images.to(self.mean.device)
        scaled = images.to(self.mean.dtype, copy=True, memory_format=torch.channels_last)
        return scaled.sub_(self.mean).div_(self.std)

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
