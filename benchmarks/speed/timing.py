"""Timing contenders in turn, so that a machine whose speed drifts treats them alike."""

import gc
import os
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

Work = Callable[[], object]
Rows = Iterator[list[str]]


class Bench(Namespace):
    """The command's arguments, and the measurements that depend on them."""

    def _now(self) -> float:
        if self.clock == "wall":
            return time.perf_counter()
        times = os.times()
        return time.process_time() + times.children_user + times.children_system

    def _seconds(self, work: Work) -> float:
        start = self._now()
        work()
        if self.device != "cpu":
            torch.accelerator.synchronize()
        return self._now() - start

    def race(
        self, contenders: Sequence[Work], share: float = 1, warm_up: bool = True
    ) -> np.ndarray:
        """Return ``(contenders, rounds)`` seconds, spending ``share`` of the usual time."""
        for work in contenders if warm_up else ():
            self._seconds(work)
        times: list[list[float]] = [[] for _ in contenders]
        order = list(zip(contenders, times, strict=True))
        end = time.perf_counter() + share * self.seconds * len(contenders)
        while len(times[0]) < self.rounds or time.perf_counter() < end:
            order.reverse()
            for work, own in order:
                own.append(self._seconds(work))
        return np.array(times)

    def peak(self, work: Work) -> int:
        """Return the most bytes of tensors that ``work`` holds at once, of those it makes."""
        gc.collect()
        if self.device != "cpu":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            work()
            return torch.cuda.max_memory_allocated() - before
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
            work()
        events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(accumulate(event.nbytes() for event in events))


def _duration(times: np.ndarray) -> str:
    seconds = statistics.median(times)
    return f"{seconds:.1f} s" if seconds >= 10 else f"{1000 * seconds:,.1f} ms"


def row(
    name: str, ours: np.ndarray, peer: np.ndarray, peaks: Sequence[int] = (), note: str = ""
) -> list[str]:
    """The ratio is the median over rounds, with its quartiles. ``peaks`` is ours, the peer's."""
    low, middle, high = np.quantile(ours / peer, [0.25, 0.5, 0.75])
    memory = f"{peaks[0] / 1e6:,.1f} MB, {peaks[0] / peaks[1]:.2f}x" if peaks else ""
    ratio = f"{middle:.3f} ({low:.2f} to {high:.2f})"
    return [name, _duration(ours), _duration(peer), ratio, memory, note]
