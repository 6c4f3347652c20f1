"""Keeps the import paths of release 0.1 working, for the modules that now lie in subpackages."""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

_HOMES = {
    "acf.aflw": ("data.aflw",),
    "acf.windows": ("acf.batches",),
    "coco": ("data.folder", "evaluation.metrics"),
    "dataset": ("data.dataset",),
    "demo": ("data.demo",),
    "erasing": ("data.erasing",),
    "fddb": ("data.fddb", "evaluation.metrics"),
    "found": ("evaluation.found",),
    "grid": ("heads.grid",),
    "layout": ("host.channels_last",),
    "loaders": ("host.loaders",),
    "mmcv_ops": ("host.mmcv_ops",),
    "occluders": ("data.occluders",),
    "occlusion": ("evaluation.occlusion",),
    "recall": ("evaluation.recall",),
    "sizes": ("settings",),
    "stock": ("export.stock",),
    "widerface": ("data.widerface", "evaluation.metrics"),
}


def _find(homes: tuple[str, ...], name: str) -> Any:
    for home in () if name.startswith("__") else homes:
        if hasattr(module := import_module(f"{__package__}.{home}"), name):
            return getattr(module, name)
    raise AttributeError(name)


def install() -> None:
    for former, homes in _HOMES.items():
        path = f"{__package__}.{former}"
        module = sys.modules[path] = module_from_spec(ModuleSpec(path, loader=None))
        vars(module)["__getattr__"] = partial(_find, homes)
        parent, _, name = path.rpartition(".")
        vars(sys.modules[parent]).setdefault(name, module)
