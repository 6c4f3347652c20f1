"""Exact retrieval metrics, against pytorch-metric-learning's calculator on faiss."""

import multiprocessing
import resource
import sys
import time
from typing import Any

import numpy as np
import torch
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from timing import Bench, Rows, row

from ensemble_plugins.retrieval import evaluate

SAME = {"recall@1": "precision_at_1", "map@r": "mean_average_precision_at_r"}
_ROUNDS, _PER_CLASS, _WIDTH = 2, 6, 512
# The peer takes 9 bytes for each pair of a class that is asked for and a gallery vector.
_ASKED = 1000


def _vectors(count: int, classes: int, used: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return noisy unit vectors around ``used`` class centres, made with no second copy."""
    labels = torch.randint(used, (count,), generator=torch.Generator().manual_seed(seed))
    torch.manual_seed(0)
    centres = torch.randn(classes, _WIDTH // 8)
    torch.manual_seed(seed)
    vectors = torch.randn(count, _WIDTH)
    vectors[:, : _WIDTH // 8] += 1.3 * centres[labels]
    return vectors.div_(vectors.norm(dim=1, keepdim=True)), labels


def _run(ours: bool, queries: int, gallery: int, device: str) -> tuple[float, int, list[float]]:
    """Return the seconds, the whole process's peak bytes, and the scores."""
    classes = (gallery or queries) // _PER_CLASS
    data: list[Any] = [*_vectors(queries, classes, min(classes, _ASKED) if gallery else classes, 1)]
    data += _vectors(gallery, classes, classes, 2) if gallery else ()
    start = time.perf_counter()
    if ours:
        apart = dict(zip(("gallery", "gallery_labels"), data[2:], strict=False))
        scores = evaluate(data[0], data[1], device=device, **apart)
    else:
        calculator = AccuracyCalculator(
            tuple(SAME.values()), k="max_bin_count", device=torch.device(device)
        )
        theirs = calculator.get_accuracy(*data)
        scores = {key: theirs[name] for key, name in SAME.items()}
    seconds = time.perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    peak = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak, [scores[key] for key in SAME]


def rows(bench: Bench, queries: int, gallery: int) -> Rows:
    """With a ``gallery`` of 0, the queries search one another."""
    if bench.small:
        queries, gallery = queries // 100, gallery // 100
    # A process for each run, and not a child of this one, whose peak memory it would inherit.
    processes = multiprocessing.get_context("forkserver")
    runs: dict[bool, list[Any]] = {True: [], False: []}
    for ours in (True, False) * _ROUNDS:
        with processes.Pool(1) as pool:
            runs[ours].append(pool.apply(_run, (ours, queries, gallery, bench.device)))
    times, peaks, scores = (np.array([[r[i] for r in runs[o]] for o in runs]) for i in range(3))
    name = f"metrics: {queries:,} queries against {f'{gallery:,}' if gallery else 'each other'}"
    gap = abs(scores[0] - scores[1]).max()
    note = f"Recall@1 {scores[0, 0, 0]:.3f}; the scores differ by {gap:.0e}"
    yield row(name, times[0], times[1], list(peaks.max(1)), note)
