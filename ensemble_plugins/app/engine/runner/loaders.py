"""Data loaders that suit the device, and whose batches do not depend on their workers."""

import random
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device
from mmengine.dist import get_rank
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from ensemble_plugins.app.engine.runner.spawning import with_our_imports
from ensemble_plugins.io.parallel import cores_at_hand

_WORKER_KEYS = ("num_workers", "persistent_workers", "pin_memory", "prefetch_factor", "timeout")
_WORKER_KEYS += ("multiprocessing_context",)  # type: ignore[assignment]
_MOST_WORKERS = 16
_CPU_TEST_BATCH, _GPU_TEST_BATCH, _GPU_DETECTOR_BATCH = 16, 128, 8


class _SeededBatch:
    """A batch's indices. Whoever goes through them has the random streams seeded for each."""

    def __init__(self, indices: Sequence[int], place: tuple[int, ...]) -> None:
        self.indices, self.place = indices, place

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[int]:
        # Without workers, these are the streams that the model draws from.
        before = random.getstate(), np.random.get_state(), torch.get_rng_state()
        seeds = np.random.SeedSequence(self.place).generate_state(3 * len(self)).reshape(-1, 3)
        try:
            for index, (first, second, third) in zip(self.indices, seeds.tolist(), strict=True):
                random.seed(first)
                np.random.seed(second)
                torch.default_generator.manual_seed(third)
                yield index
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])
            torch.set_rng_state(before[2])


class _SeededBatches:
    """A batch sampler that seeds each sample by its epoch, its rank and its place in the order."""

    def __init__(self, batches: Any, seed: int) -> None:
        self.batches, self.seed, self.epoch = batches, (seed, get_rank()), 0
        self.sampler = getattr(batches, "sampler", None)  # which mmengine tells the epoch

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[_SeededBatch]:
        epoch, self.epoch = self.epoch, self.epoch + 1
        for number, indices in enumerate(self.batches):
            yield _SeededBatch(indices, (*self.seed, epoch, number))


class Loader(DataLoader):
    """Starts its workers at the first batch, once the hooks have prepared the data set."""

    def set_epoch(self, epoch: int) -> None:
        assert isinstance(self.batch_sampler, _SeededBatches)
        self.batch_sampler.epoch = epoch

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if getattr(self.dataset, "is_in_memory", False):  # perhaps in the device's
            self.num_workers, self.pin_memory, self.timeout = 0, False, 0
        if self.num_workers:
            self.multiprocessing_context = with_our_imports(self.multiprocessing_context)
        yield from super().__iter__()


def _same_size_batches(loader: DataLoader) -> list[list[int]]:
    """Join neighbours of one size. Padding the others to match would change what is detected."""

    def size(index: int) -> tuple[Any, Any]:
        record = loader.dataset.get_data_info(index)  # type: ignore[attr-defined]
        return record.get("width"), record.get("height", index)

    runs, most = [list(run) for _, run in groupby(loader.sampler, size)], _GPU_DETECTOR_BATCH
    return [run[start : start + most] for run in runs for start in range(0, len(run), most)]


def default_workers(device: str) -> int:
    """A GPU leaves all cores but one for loading. A CPU needs most of them for the network."""
    cores = cores_at_hand()
    return min(_MOST_WORKERS, cores // 4 if device == "cpu" else max(1, cores - 1))


def build_loader(settings: dict[str, Any], seed: int | None, diff_rank_seed: bool) -> Loader:
    """Build a config's loader. The device decides the workers and batch size that it leaves out."""
    device, rest = get_device(), {k: v for k, v in settings.items() if k not in _WORKER_KEYS}
    is_open = "batch_size" not in rest and not rest.get("batch_sampler")
    if is_open and "size" in settings["dataset"]:
        rest["batch_size"] = _CPU_TEST_BATCH if device == "cpu" else _GPU_TEST_BATCH
    stock = Runner.build_dataloader(rest, seed, diff_rank_seed)
    if hasattr(stock.dataset, "is_seeded"):  # it would otherwise seed its workers itself
        stock.dataset.is_seeded = True
    batches: Any = stock.batch_sampler
    if is_open and device != "cpu" and getattr(stock.dataset, "test_mode", False):
        batches = _same_size_batches(stock)
    options = {key: settings[key] for key in _WORKER_KEYS if key in settings}
    workers = options.setdefault("num_workers", min(default_workers(device), len(batches) - 1))
    options["num_workers"] = workers = max(0, workers)
    options["persistent_workers"] = workers > 0 and options.get("persistent_workers", True)
    options.setdefault("pin_memory", device == "cuda")
    return Loader(
        stock.dataset,
        batch_sampler=_SeededBatches(batches, seed or 0),  # type: ignore[arg-type]
        collate_fn=stock.collate_fn,
        worker_init_fn=stock.worker_init_fn if "worker_init_fn" in settings else None,
        generator=torch.Generator(),  # or starting workers would draw from the model's stream
        **options,
    )
