"""Choosing the device and the precision, and joining the other processes under ``torchrun``."""

import os
import shutil
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import mmengine.device.utils
import torch
from mmengine import Config

from ensemble_plugins.core.checks import check_count
from ensemble_plugins.io.progress import say


def _own(device: str) -> torch.device:
    """Return this rank's device. Touching plain ``cuda`` would open a context on GPU 0."""
    target = torch.device(device)
    is_open = target.index is None or int(os.environ.get("WORLD_SIZE", 1)) > 1
    if target.type == "cuda" and is_open and "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    return target


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0].partition(" (Triggered internally")[0]


def _why_no_cuda() -> str:
    """torch warns of this only once, perhaps as a host was imported, so it is asked again."""
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        return _first_line(error) + f" (CUDA_VISIBLE_DEVICES is {hidden!r})" * (hidden is not None)
    return "torch finds no CUDA device"


def default_device() -> str:
    """Return a GPU if torch can use one, and warn of one that it cannot use."""
    with warnings.catch_warnings(record=True, action="always") as complaints:
        if torch.cuda.is_available():
            return "cuda"
    reason = None
    if complaints:
        reason = _first_line(complaints[0].message)
    elif shutil.which("nvidia-smi") or os.path.exists("/dev/nvidiactl"):
        reason = _why_no_cuda()
    elif torch.backends.mps.is_available():
        reason = "Apple's is taken only with --device mps"
    if reason:
        warnings.warn(f"The GPU is not used, so this runs on the CPU: {reason}", stacklevel=1)
    return "cpu"


def choose_device(name: str | None) -> str:
    """Return the device to compute on: ``name``, or else a GPU when there is one."""
    name = name or default_device()
    try:
        torch.zeros(1, device=_own(name)).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(
            f"cannot compute on the device {name!r} ({_first_line(error)}): try --device cpu"
        ) from error
    return name


def announce_device(device: str) -> None:
    is_gpu = torch.device(device).type == "cuda"
    say(
        f"device: {device} ({torch.cuda.get_device_name(device)})"
        if is_gpu
        else f"device: {device}"
    )


def _group_options(target: torch.device, dist_cfg: Mapping[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in dist_cfg.items() if key != "port"}  # torchrun's to set
    if options.get("backend", "nccl") == "nccl":  # which mmdet's configs name for any device
        options["backend"] = "nccl" if target.type == "cuda" else "gloo"
    if "timeout" in options:
        check_count("env_cfg.dist_cfg.timeout, in seconds,", options["timeout"])
        options["timeout"] = timedelta(seconds=options["timeout"])
    return options


def join_ranks(device: str, dist_cfg: Mapping[str, Any] | None = None) -> str:
    """Connect to the other ranks, if there are any, and return the device that this one uses."""
    target = _own(device)
    # The Runner has no device setting: it reads this variable, which is fixed at import.
    mmengine.device.utils.DEVICE = target.type
    if target.type == "cuda" and target.index is not None:
        torch.cuda.set_device(target.index)
    # mmengine's own set-up assumes one GPU for each rank.
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not torch.distributed.is_initialized():
        try:
            torch.distributed.init_process_group(**_group_options(target, dist_cfg or {}))
        except (AssertionError, TypeError) as error:
            raise ValueError(f"cannot apply env_cfg.dist_cfg: {error}") from error
    return str(target)


def place_runner(config: Config, device: str) -> None:
    """Make the Runner that is built from ``config`` use ``device`` and any other ranks."""
    join_ranks(device, (config.get("env_cfg") or {}).get("dist_cfg"))
    if torch.distributed.is_initialized():
        config.launcher = "pytorch"
        if torch.device(device).type == "cpu":
            wrapper = config.get("model_wrapper_cfg") or {}
            unused = config.get("find_unused_parameters", False)
            defaults = {"broadcast_buffers": False, "find_unused_parameters": unused}
            config.model_wrapper_cfg = {**defaults, **wrapper, "device_ids": None}
