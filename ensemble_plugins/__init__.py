"""The gain of an ensemble at the inference cost of one model.

Import the subpackage for your host: ``classification`` (timm), ``retrieval``
(pytorch-metric-learning) or ``detection`` (mmdet). This module imports none of them: each of its
functions imports its host when it is called.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ensemble_plugins.api.merge import distil, merge
    from ensemble_plugins.api.models import export, load
    from ensemble_plugins.api.runs import compare, train
    from ensemble_plugins.core.averaging import average
    from ensemble_plugins.teachers.frozen import Teachers

__version__ = "0.4.0"
__all__ = [
    "Teachers",
    "__version__",
    "average",
    "compare",
    "distil",
    "export",
    "load",
    "merge",
    "train",
]

_HOMES = {
    "Teachers": "teachers.frozen",
    "average": "core.averaging",
    "compare": "api.runs",
    "distil": "api.merge",
    "export": "api.models",
    "load": "api.models",
    "merge": "api.merge",
    "train": "api.runs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
