"""A user's data sets and batches, whose items may be tuples or dictionaries."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

BATCH_SIZE = 32
_KEYS = (
    ("image", "images", "img", "pixel_values", "input", "inputs", "x"),
    ("label", "labels", "target", "targets", "y"),
    ("sample_id", "sample_ids"),
)


def unpack(item: Any) -> tuple[Any, Any, Any]:
    """Return the image, label and sample id of an item or a batch. What it lacks is None.

    >>> unpack({"pixel_values": "image", "label": 3}), unpack(["image", 3, 7])
    (('image', 3, None), ('image', 3, 7))
    """
    if isinstance(item, Mapping):
        item = [next((item[key] for key in keys if key in item), None) for keys in _KEYS]
        if item[0] is None:
            raise ValueError(f"a dictionary must hold its images under one of the keys {_KEYS[0]}")
    parts = [*item, None, None] if isinstance(item, list | tuple) else [item, None, None]
    return parts[0], parts[1], parts[2]


def _is_data_set(data: Any) -> bool:
    """A list, like anything else with rows, may hold either single images or batches."""
    if isinstance(data, Dataset) or not isinstance(data, Iterable):
        return True
    has_rows = hasattr(data, "__getitem__") and isinstance(data, Sized) and len(data) > 0
    return has_rows and getattr(unpack(cast(Any, data)[0])[0], "ndim", None) == 3


def labelled_batches(data: Iterable[Any] | Dataset) -> Iterator[tuple[Tensor, Tensor, Any]]:
    """Yield the unpacked batches of a loader, or those of a data set in a fixed random order."""
    batches: Any = data
    if _is_data_set(batches):
        shuffle, seeded = not isinstance(data, IterableDataset), torch.Generator().manual_seed(0)
        batches = DataLoader(batches, BATCH_SIZE, shuffle, generator=seeded)
    for images, labels, sample_ids in map(unpack, batches):
        if not (isinstance(images, Tensor) and isinstance(labels, Tensor)):
            raise ValueError("give batches of images and labels as tensors, in pairs or in dicts")
        yield images, labels, sample_ids


class Indexed(Dataset):
    """A data set of ``(image, label, sample id)``, by which fitted ``Teachers`` know each image.

    Args:
        labelled: a data set of pairs or dictionaries, in the order that ``Teachers.fit`` saw.
            It may augment its images.
        unlabelled: a data set of further images, which get the label -1.
    """

    def __init__(self, labelled: Any, unlabelled: Any = None) -> None:
        self.labelled, self.unlabelled = labelled, () if unlabelled is None else unlabelled
        if len(self.unlabelled):
            label = torch.as_tensor(unpack(labelled[0])[1])
            self.no_label = torch.full_like(label, -1, dtype=_signed(label).dtype)

    def __len__(self) -> int:
        return len(self.labelled) + len(self.unlabelled)

    def __getitem__(self, index: int) -> tuple[Any, Tensor, int]:
        if (extra := (index := range(len(self))[index]) - len(self.labelled)) >= 0:
            return unpack(self.unlabelled[extra])[0], self.no_label, index
        image, label, _ = unpack(self.labelled[index])
        return image, _signed(torch.as_tensor(label)), index


def _signed(label: Tensor) -> Tensor:
    return label.float() if label.ndim else label.long()
