"""Reading and writing ``.pth`` files without ever running code from one."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ensemble_plugins.io.atomic import staged


class _Skipped:
    """Takes the place of an object in a pickle, and does nothing whatever it is given."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _scalar(dtype: np.dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype).item()


def _stand_in(name: str) -> tuple[Any, str]:
    # torch keeps one name for each allowed object, so each name needs a class of its own.
    return type("Skipped", (_Skipped,), {}), name


# mmengine pickles its log history, which refers to getattr. Allowing getattr is as unsafe as
# allowing everything, so those names load as inert stand-ins and the history is dropped.
_ALLOWED: list[Any] = [
    argparse.Namespace,  # timm's train.py stores its flags
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhilqefd"},
    (_scalar, "numpy._core.multiarray.scalar"),
    (lambda *args: _scalar(*args), "numpy.core.multiarray.scalar"),
    _stand_in("mmengine.logging.history_buffer.HistoryBuffer"),
    _stand_in("builtins.getattr"),
    _stand_in("numpy.ndarray"),
    _stand_in("numpy._core.multiarray._reconstruct"),
    _stand_in("numpy.core.multiarray._reconstruct"),
]


def plain(value: Any) -> Any:
    """Return ``value`` as tensors and built-in values, which ``weights_only=True`` accepts."""
    if isinstance(value, Counter):  # a scheduler's milestones
        return value
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if not isinstance(item, _Skipped)}
    if isinstance(value, list | tuple):
        items = map(plain, value)
        return list(items) if isinstance(value, list) else tuple(items)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value


def read_weights(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"no checkpoint at {path}: check the path")
    try:
        with torch.serialization.safe_globals(_ALLOWED):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch has no one exception for a damaged file
        raise ValueError(
            f"cannot open {path}: it is damaged, is not a checkpoint, or holds Python objects "
            "that could run code. Save it again with only tensors and plain values"
        ) from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, not a checkpoint")
    if "message_hub" in content:
        content["message_hub"] = without_history(content["message_hub"])
    return content


def without_history(hub: dict[str, Any]) -> dict[str, Any]:
    """Return mmengine's ``message_hub`` entry without the log history."""
    info = plain(hub["runtime_info"])
    return {"log_scalars": {}, "runtime_info": info, "resumed_keys": dict.fromkeys(info, True)}


def write_weights(path: Path, content: dict[str, Any]) -> None:
    with staged(path) as scratch:
        torch.save(content, scratch)
