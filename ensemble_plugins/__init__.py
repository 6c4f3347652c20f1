"""The gain of an ensemble at the inference cost of one model.

Import the subpackage for your host: ``classification`` (timm), ``retrieval``
(pytorch-metric-learning) or ``detection`` (mmdet). This module imports none of them: each of its
functions imports its host when it is called.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ensemble_plugins.teachers import READERS

if TYPE_CHECKING:
    from ensemble_plugins.app.api.merge import distil, merge
    from ensemble_plugins.app.api.models import export, load
    from ensemble_plugins.app.api.runs import compare, suggest, train
    from ensemble_plugins.core.averaging import average
    from ensemble_plugins.core.batches import Indexed
    from ensemble_plugins.core.step_size import find_learning_rate
    from ensemble_plugins.teachers.frozen import Teachers

__version__ = "0.4.0"
__all__ = [
    "Indexed",
    "Teachers",
    "__version__",
    "average",
    "compare",
    "distil",
    "export",
    "find_learning_rate",
    "load",
    "merge",
    "suggest",
    "train",
]

_HOMES = {
    "Indexed": "core.batches",
    "Teachers": "teachers.frozen",
    "average": "core.averaging",
    "compare": "app.api.runs",
    "distil": "app.api.merge",
    "export": "app.api.models",
    "find_learning_rate": "core.step_size",
    "load": "app.api.models",
    "merge": "app.api.merge",
    "suggest": "app.api.runs",
    "train": "app.api.runs",
}


def _read_teacher(path: Path, model: str | None) -> Any:
    from ensemble_plugins.app.api.teachers import read_teacher

    return read_teacher(path, model)


READERS.append(_read_teacher)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
