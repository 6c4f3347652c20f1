"""Choosing the device and the precision, and joining the other processes under ``torchrun``."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import mmengine.device.utils
import torch
from mmengine import Config
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def choose_device(name: str | None) -> str:
    """Return the device to compute on: ``name``, or else a GPU when there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"cannot compute on the device {name!r}: try --device cpu") from error
    if name == "cpu" and platform.libc_ver()[0] == "glibc":
        # glibc hands each large tensor back to the kernel, and faulting the pages in again at
        # every step takes up to a fifth of a CPU run.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    return name


def join_ranks(device: str) -> None:
    """Make ``device`` the one that Runners use, and connect to the other ranks if there are any."""
    target = torch.device(device)
    # The Runner has no device setting: it reads this variable, which is fixed at import.
    mmengine.device.utils.DEVICE = target.type
    if target.type == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", target.index or 0)))
    # mmengine's own set-up assumes one GPU for each rank.
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("nccl" if target.type == "cuda" else "gloo")


def place_runner(config: Config, device: str) -> None:
    """Make the Runner that is built from ``config`` use ``device`` and any other ranks."""
    join_ranks(device)
    if torch.distributed.is_initialized():
        config.launcher = "pytorch"
        if torch.device(device).type == "cpu":
            wrapper = config.get("model_wrapper_cfg") or {}
            config.model_wrapper_cfg = {"broadcast_buffers": False, **wrapper, "device_ids": None}


@OPTIM_WRAPPERS.register_module()
class CPUAmpOptimWrapper(OptimWrapper):
    """Trains in bfloat16 on a CPU, which mmengine's ``AmpOptimWrapper`` refuses to do."""

    @contextmanager
    def optim_context(self, model: torch.nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast("cpu", torch.bfloat16):
            yield


def set_precision(config: Config, device: str) -> None:
    """Apply the config's ``amp``. ``"auto"`` means on a processor with bfloat16 instructions."""
    amp, on_cpu = config.get("amp", False), torch.device(device).type == "cpu"
    if amp not in (True, False, "auto"):
        raise ValueError(f'amp must be True, False or "auto", got {amp!r}')
    if amp == "auto":
        amp = on_cpu and torch.cpu._is_avx512_bf16_supported()
    if amp:
        config.optim_wrapper.type = "CPUAmpOptimWrapper" if on_cpu else "AmpOptimWrapper"
