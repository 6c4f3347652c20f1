"""The milliseconds that a deployed network takes for one image, on this machine."""

import platform
import re
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.deploy.onnx_files import FILE, OnnxNetwork, quantise, write_onnx
from ensemble_plugins.app.engine.job import Job
from ensemble_plugins.io.remembered import remembered

_SECONDS, _WARM_UP = 0.3, 3


def parse_latency(given: object) -> float:
    """Return the milliseconds of text such as ``5ms`` or ``0.02 s``, or of a number."""
    found = re.fullmatch(r"\s*(\d*\.?\d+)\s*(m?s)\s*", str(given).lower())
    value = float(found[1]) * (1000 if found[2] == "s" else 1) if found else given
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e7:
        raise ValueError(f"--latency takes a time with its unit, as in 5ms, got {given!r}")
    return float(value)


def timed_as(device: str) -> str:
    runtime = "ONNX Runtime, one CPU thread" if device == "cpu" else f"torch on {device}"
    return f"{runtime}, a batch of one"


def _milliseconds(answer: Callable[[], object], clock: Callable[[], float]) -> float:
    for _ in range(_WARM_UP):
        answer()
    started, count = clock(), 0
    while count < _WARM_UP or clock() - started < _SECONDS:
        answer()
        count += 1
    return float(f"{1000 * (clock() - started) / count:.3g}")


def file_milliseconds(path: Path, inputs: Tensor) -> float:
    """The thread's own time, which other work on the machine hardly changes."""
    session, feed = OnnxNetwork(path, threads=1).session, {"input": inputs[:1].contiguous().numpy()}
    return _milliseconds(lambda: session.run(None, feed), time.thread_time)


@torch.no_grad()
def milliseconds(network: nn.Module, inputs: Tensor, device: str, int8: str | None = None) -> float:
    """Time a network on two or more ``inputs``. On a CPU, an architecture is timed only once."""
    if device != "cpu":
        network, image = network.to(device), inputs[:1].to(device)
        return _milliseconds(lambda: network(image).cpu(), time.perf_counter)
    import onnxruntime

    def measure() -> bytes:
        with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng([]):
            write_onnx(network, inputs, path := Path(folder, FILE))
            if int8:
                quantise(path, path := Path(folder, "int8.onnx"), int8, inputs)
            return str(file_milliseconds(path, inputs)).encode()

    layers = re.sub(r" at 0x\w+", "", repr(network)), [p.shape for p in network.parameters()]
    machine = platform.node(), platform.machine(), onnxruntime.__version__
    return float(remembered(repr((machine, layers, inputs.shape[1:], int8)).encode(), measure))


def latency_of(job: Job, trained: Checkpoint, device: str) -> dict[str, Any] | None:
    """Time a classifier or an embedder. A failure here must not cost a run its results."""
    if trained.job == "detection":  # whose time depends on its boxes
        return None
    try:
        taken = milliseconds(*job.deployed(trained), device)
    except Exception as error:  # the `onnx` extra may be absent, and its exporter raises anything
        reason = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
        warnings.warn(f"The model was not timed ({reason})", stacklevel=1)
        return None
    return {"milliseconds": taken, "timed_as": timed_as(device)}
