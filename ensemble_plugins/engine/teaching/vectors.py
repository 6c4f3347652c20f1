"""Passing images through a teacher once, or finding its vectors in the cache."""

import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.dist import all_gather_object, get_dist_info
from torch import Tensor

from ensemble_plugins.core.sizes import Size, as_size, height_and_width, scaled_to
from ensemble_plugins.engine.data.images import LabelledImages, Normalise
from ensemble_plugins.engine.run import Run
from ensemble_plugins.engine.runner.precision import training_precision
from ensemble_plugins.io.inspection import inspect_images
from ensemble_plugins.io.labels.samples import Sample
from ensemble_plugins.io.parallel import in_threads
from ensemble_plugins.io.progress import quiet, track
from ensemble_plugins.teachers.cache import Entry, VectorCache
from ensemble_plugins.teachers.frozen import IMAGENET
from ensemble_plugins.teachers.teacher import Teacher

_BATCH, _BATCHES_A_WRITE = 32, 16


class Vectors(NamedTuple):
    values: Tensor
    seconds: float
    """What they took to compute, whether now or in the run that cached them."""


def _framing(run: Run, teacher: Teacher) -> tuple[Size, dict[str, Any]]:
    tested = run.config.test_dataloader.dataset
    framing = {key: tested[key] for key in ("crop_mode", "levels") if key in tested}
    size = as_size(*height_and_width(teacher.size or tested.size))
    # A square teacher is shown all that its student sees, squashed.
    return scaled_to(tested.size, size) if isinstance(size, int) else size, framing


def _cache(run: Run, teacher: Teacher, with_logits: bool) -> VectorCache:
    precision = training_precision(run.config, run.device)
    return VectorCache(teacher, (*_framing(run, teacher), with_logits, precision._enabled))


def seconds_to_pass(
    run: Run, teacher: Teacher, paths: Sequence[Path], *, with_logits: bool = False
) -> tuple[float, float]:
    """Return the seconds for one image, and for those not yet cached. This passes two batches."""
    batches = filter(None, [paths[:_BATCH], paths[_BATCH : 2 * _BATCH]])
    with quiet():  # the first is slower, since it compiles kernels
        each = min(
            vectors_of(run, teacher, b, with_logits=with_logits).seconds / len(b) for b in batches
        )
    digests = [facts.digest for facts in inspect_images(paths)]
    missing = len(set(digests)) - len(_cache(run, teacher, with_logits).read(digests))
    return each, each * missing


def vectors_of(
    run: Run, teacher: Teacher, paths: Sequence[Path], *, with_logits: bool = False
) -> Vectors:
    """Return a teacher's vector of each whole image. The ranks share the work."""
    size, framing = _framing(run, teacher)
    images = LabelledImages([Sample(path, "") for path in paths], [""], size, **framing)
    precision, cache = training_precision(run.config, run.device), _cache(run, teacher, with_logits)
    digests = [facts.digest for facts in inspect_images(paths)]
    rank, ranks = get_dist_info()
    found = cache.read(digests[rank::ranks])
    missing = [row for row in range(rank, len(paths), ranks) if digests[row] not in found]
    normalise = Normalise(IMAGENET).to(run.device)
    pixels, starts = in_threads(images.inputs, missing), range(0, len(missing), _BATCH)
    new: list[tuple[bytes, Entry]] = []
    for start in track(starts, f"teacher {teacher.name}", len(starts)) if missing else ():
        started, rows = time.monotonic(), missing[start : start + _BATCH]
        batch = teacher.adapt(normalise.scale(torch.stack([*islice(pixels, _BATCH)])), IMAGENET)
        with precision:
            values = teacher.vectors(batch, with_logits=with_logits).half().cpu()
        if not values.isfinite().all():
            raise ValueError(
                f"the teacher {teacher.name} gives numbers that are not finite: leave it out"
            )
        seconds = (time.monotonic() - started) / len(rows)
        new += [
            (digests[row], (own, seconds)) for row, own in zip(rows, values.numpy(), strict=True)
        ]
        if len(new) >= _BATCH * _BATCHES_A_WRITE or start == starts[-1]:
            cache.write(new)
            found.update(new)
            new = []
    found = {key: entry for part in all_gather_object(found) for key, entry in part.items()}
    vectors, times = zip(*(found[digest] for digest in digests), strict=True)
    return Vectors(torch.from_numpy(np.stack(vectors)), sum(times) / ranks)
