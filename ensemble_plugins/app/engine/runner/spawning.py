"""Loader workers that start from nothing, as on Windows, and must import the plugins first.

On mmcv-lite, unpickling one of mmdet's data sets fails until the detection plugin is imported.
A worker's ``worker_init_fn`` would come too late for that.
"""

import copy
import multiprocessing
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any


class _Imported:
    """Imports a module when it is unpickled."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, (self.name,)


def _after_imports(modules: list[Any], target: Callable[..., None], *args: Any) -> None:
    target(*args)


def with_our_imports(context: Any) -> Any:
    """Return a context whose processes import our loaded subpackages before their arguments."""
    context = context or multiprocessing.get_context()
    ours = [name for name in [*sys.modules] if name.rpartition(".")[0] == "ensemble_plugins"]
    first, process = [*map(_Imported, ours)], type(context).Process
    context = copy.copy(context)
    context.Process = lambda target, args: process(
        target=partial(_after_imports, first, target), args=args
    )
    return context
