"""Leaving the caller's process as it was. mmengine's Runner sets a good deal of it for itself."""

import logging
import multiprocessing
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mmengine.device.utils
import numpy as np
import torch
from mmengine.utils import ManagerMixin

_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def _managers(parent: Any = ManagerMixin) -> Iterator[Any]:
    for child in parent.__subclasses__():
        yield child
        yield from _managers(child)


def _restore_managers(before: dict[Any, dict[str, Any]]) -> None:
    """Forget the run's scope, logger, message hub and visualiser. The newest of each is current."""
    for manager in _managers():
        kept = before.get(manager, {})
        for name in manager._instance_dict.keys() - kept.keys():
            for handler in getattr(manager._instance_dict[name], "handlers", ()):
                if isinstance(handler, logging.FileHandler):
                    handler.close()
        manager._instance_dict.clear()
        manager._instance_dict.update(kept)


def _restore_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextmanager
def restoring_process_state() -> Iterator[None]:
    """Put back the random streams, and the settings of torch, mmengine, OpenCV and the system."""
    with ExitStack() as stack:
        undo = stack.callback
        undo(random.setstate, random.getstate())
        undo(np.random.set_state, np.random.get_state())
        undo(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            undo(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            undo(torch.cuda.set_device, torch.cuda.current_device())
        undo(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        for name in ("benchmark", "deterministic"):
            undo(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
        undo(setattr, mmengine.device.utils, "DEVICE", mmengine.device.utils.DEVICE)
        undo(_restore_managers, {manager: dict(manager._instance_dict) for manager in _managers()})
        method = multiprocessing.get_start_method(allow_none=True)
        undo(multiprocessing.set_start_method, method, force=True)
        for name in _VARIABLES:
            undo(_restore_variable, name, os.environ.get(name))
        for logger in list(logging.root.manager.loggerDict.values()):
            if isinstance(logger, logging.Logger):
                undo(logger.setLevel, logger.level)
        if cv2 := sys.modules.get("cv2"):  # which mmengine imports
            undo(cv2.setNumThreads, cv2.getNumThreads())
        if sys.platform != "win32":
            import resource

            open_files = resource.RLIMIT_NOFILE
            undo(resource.setrlimit, open_files, resource.getrlimit(open_files))
        yield
