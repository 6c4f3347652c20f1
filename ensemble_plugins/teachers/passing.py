"""Passing a data set through teachers once, or finding their vectors in the cache."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader

from ensemble_plugins.core.batches import BATCH_SIZE, unpack
from ensemble_plugins.core.ranks import from_all_ranks, world_size
from ensemble_plugins.io.progress import track
from ensemble_plugins.teachers.cache import Entry, VectorCache
from ensemble_plugins.teachers.teacher import Teacher

_ROWS_A_WRITE = 512


class Passed(NamedTuple):
    vectors: list[Tensor]
    """For each teacher, ``(images, width)``."""
    labels: list[Any]
    seconds: float
    """What the vectors took to compute, whether now or in the run that cached them."""


class _Reader:
    """One teacher's vectors, by the images' digests."""

    def __init__(self, teacher: Teacher, with_logits: bool, device: torch.device) -> None:
        self.teacher, self.with_logits, self.device = teacher, with_logits, device
        self.cache = VectorCache(teacher, (with_logits, torch.is_autocast_enabled(device.type)))
        self.found: dict[bytes, Entry] = {}
        self.unsaved: dict[bytes, Entry] = {}

    def lacks(self, digests: Sequence[bytes]) -> bool:
        self.found |= self.cache.read([each for each in digests if each not in self.found])
        return not all(each in self.found for each in digests)

    def read(self, images: Tensor, digests: Sequence[bytes], given: Mapping[str, Any]) -> None:
        started, teacher = time.monotonic(), self.teacher
        images = images.to(self.device, memory_format=torch.channels_last)
        vectors = teacher.vectors(teacher.adapt(images, given), with_logits=self.with_logits)
        if not (vectors := vectors.half().cpu()).isfinite().all():
            raise ValueError(
                f"the teacher {teacher.name} gives numbers that are not finite: leave it out"
            )
        seconds = (time.monotonic() - started) / len(images)
        new = {key: (own, seconds) for key, own in zip(digests, vectors.numpy(), strict=True)}
        self.found |= new
        self.unsaved |= new
        if len(self.unsaved) >= _ROWS_A_WRITE:
            self.save()

    def save(self) -> None:
        self.cache.write(self.unsaved.items())
        self.unsaved = {}


def pass_images(
    teachers: Sequence[tuple[Teacher, bool]],
    data: Any,
    normalisation: Mapping[str, Any],
    device: torch.device,
) -> Passed:
    """Return each teacher's vector of each image, with its logits if it is paired with True.

    ``data`` is a data set, or a loader whose workers read it in order. One that has ``digests``
    and ``labels`` is not read where the cache knows its images. The ranks share the work.
    """
    options = {key: getattr(data, key) for key in ("num_workers", "collate_fn") if key in dir(data)}
    data = data.dataset if isinstance(data, DataLoader) else data
    if not (hasattr(data, "__len__") and len(data)):
        raise ValueError("teachers need a data set that has a length and at least one image")
    readers = [_Reader(teacher, with_logits, device) for teacher, with_logits in teachers]
    rows = range(dist.get_rank() if world_size() > 1 else 0, len(data), world_size())
    batches = [[*rows[start : start + BATCH_SIZE]] for start in range(0, len(rows), BATCH_SIZE)]
    known: dict[int, tuple[bytes, Any]] = {}
    if hasattr(data, "digests"):
        known = dict(enumerate(zip(data.digests, data.labels, strict=True)))
        batches = [b for b in batches if any(r.lacks([known[n][0] for n in b]) for r in readers)]
    scale = repr([normalisation.get(key) for key in ("mean", "std")]).encode()
    loader = DataLoader(data, batch_sampler=batches, generator=torch.Generator(), **options)
    title = "vectors of " + ", ".join(teacher.name for teacher, _ in teachers)
    for own, batch in zip(batches, track(loader, title, len(batches)), strict=True):
        images, labels, _ = unpack(batch)
        if not (isinstance(images, Tensor) and images.is_floating_point()):
            raise ValueError("teachers need a data set of normalised images, as float tensors")
        for place, row in enumerate(own):
            if row not in known:
                pixels = images[place].float().cpu().numpy().tobytes()
                label = None if labels is None else torch.as_tensor(labels[place]).tolist()
                known[row] = hashlib.sha256(scale + pixels).digest(), label
        digests = [known[row][0] for row in own]
        for reader in readers:
            if reader.lacks(digests):
                reader.read(images, digests, normalisation)
    known = {row: each for part in from_all_ranks(known) for row, each in part.items()}
    vectors, seconds = [], 0.0
    for reader in readers:
        reader.save()
        found = {key: entry for part in from_all_ranks(reader.found) for key, entry in part.items()}
        values, times = zip(*(found[known[row][0]] for row in range(len(data))), strict=True)
        vectors.append(torch.from_numpy(np.stack(values)))
        seconds += sum(times) / world_size()
    return Passed(vectors, [known[row][1] for row in range(len(data))], seconds)
