"""Reading and writing ``.pth`` files without ever running code from one."""

import argparse
import base64
import io
import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch

from ensemble_plugins.io.atomic import staged

_META = "ensemble_plugins_meta"
"""In a safetensors file's metadata, tensors that are not weights, where timm does not load them."""


class _Skipped:
    """Takes the place of an object in a pickle, and does nothing whatever it is given."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _Array(np.ndarray):
    """A pickled array of numbers. NumPy's own class would also build one of raw pointers."""

    def __new__(cls, *args: object) -> "_Array":
        return np.empty(0).view(cls)

    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, *data = state
        if dtype.kind not in "biuf":
            raise ValueError(f"an array of {dtype}")
        super().__setstate__((version, shape, np.dtype(dtype.str), *data))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def _scalar(dtype: np.dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype).item()


def _path_as_text(name: str) -> tuple[Any, str]:
    return lambda *parts: str(PurePath(*parts)), name


def _stand_in(name: str) -> tuple[Any, str]:
    # torch keeps one name for each allowed object, so each name needs a class of its own.
    return type("Skipped", (_Skipped,), {}), name


# mmengine pickles its log history, which refers to getattr. Allowing getattr is as unsafe as
# allowing everything, so those names load as inert stand-ins and the history is dropped.
_ALLOWED: list[Any] = [
    argparse.Namespace,  # timm's train.py stores its flags
    *(  # which may be among those flags, or among Lightning's hyper-parameters
        _path_as_text(f"{module}.{system}Path")
        for module in ("pathlib", "pathlib._local")
        for system in ("Posix", "Windows")
    ),
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlqefd"},
    (_scalar, "numpy._core.multiarray.scalar"),
    (lambda *args: _scalar(*args), "numpy.core.multiarray.scalar"),
    _stand_in("mmengine.logging.history_buffer.HistoryBuffer"),
    _stand_in("builtins.getattr"),
    (_Array, "numpy.ndarray"),
    (lambda *args: _Array(), "numpy._core.multiarray._reconstruct"),
    (lambda *args: _Array(), "numpy.core.multiarray._reconstruct"),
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


def non_finite(weights: Mapping[str, Any], *, allow_infinite: bool = False) -> set[str]:
    """Return the names of the tensors that hold a NaN or an infinity."""
    return {
        name
        for name, value in weights.items()
        if torch.is_tensor(value) and (value.isnan() if allow_infinite else ~value.isfinite()).any()
    }


def _refuse_if_short_of_memory(error: Exception, path: Path) -> None:
    """torch and safetensors report a failed allocation as they would any other fault."""
    words = "allocate memory|not enough memory|out of memory|bad_alloc"
    if isinstance(error, MemoryError) or re.search(words, str(error), re.IGNORECASE):
        raise OSError(
            f"not enough memory to open {path}: free some, or merge fewer checkpoints at once"
        ) from error


def check_archive(path: Path) -> None:
    """Refuse a zip file, such as torch writes, whose checksums fail. torch does not read them."""
    if not zipfile.is_zipfile(path):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                with archive.open(entry) as file:
                    while entry.CRC and file.read(1 << 24):  # torch can be told to write none
                        pass
    except Exception as error:  # zipfile has no one exception for a damaged header
        _refuse_if_short_of_memory(error, path)
        raise ValueError(f"{path} is damaged ({error}): restore it from a copy") from error


def _load_safetensors(path: Path) -> dict[str, Any]:
    from safetensors import safe_open
    from safetensors.torch import load, load_file

    with safe_open(path, "pt") as file:
        meta = (file.metadata() or {}).get(_META)
    weights = load_file(path)
    return {"meta": load(base64.b64decode(meta)), "state_dict": weights} if meta else weights


def _load(path: Path, map_location: Any) -> Any:
    if path.suffix.lower() == ".safetensors":
        return _load_safetensors(path)
    with torch.serialization.safe_globals(_ALLOWED):
        return torch.load(path, map_location=map_location, weights_only=True)


def read_weights(path: Path, map_location: Any = "cpu") -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"no checkpoint at {path}: check the path")
    check_archive(path)
    try:
        content = _load(path, map_location)
    except (ImportError, PermissionError):
        raise
    except Exception as error:  # torch has no one exception for a damaged file
        _refuse_if_short_of_memory(error, path)
        raise ValueError(
            f"cannot open {path}: it is damaged, is not a checkpoint, or holds Python objects "
            "that could run code. Save it again with only tensors and plain values"
        ) from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, not a checkpoint")
    if "message_hub" in content:
        content["message_hub"] = without_history(content["message_hub"])
    return content


@contextmanager
def loading_no_code() -> Iterator[None]:
    """Hold a host's own ``torch.load`` to weights, until the block ends.

    mmengine unpickles whatever it downloads, and its fork does so with any file that torch refuses.
    """
    forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    before = {name: os.environ[name] for name in forced if name in os.environ}
    os.environ.update(forced)
    try:
        with torch.serialization.safe_globals(_ALLOWED):
            yield
    except UnpicklingError as error:
        raise ValueError(
            "a file of weights that the config names is damaged, or holds Python objects that "
            "could run code. Save it again with only tensors and plain values"
        ) from error
    finally:
        for name in forced:
            del os.environ[name]
        os.environ.update(before)


def without_history(hub: dict[str, Any]) -> dict[str, Any]:
    """Return mmengine's ``message_hub`` entry without the log history."""
    info = plain(hub["runtime_info"])
    return {"log_scalars": {}, "runtime_info": info, "resumed_keys": dict.fromkeys(info, True)}


def write_weights(path: Path, content: dict[str, Any]) -> None:
    torch.save(content, buffer := io.BytesIO())  # torch's own writer hides why a write failed
    with staged(path) as scratch:
        scratch.write_bytes(buffer.getbuffer())


def add_meta(path: Path, meta: dict[str, torch.Tensor]) -> None:
    """Add tensors to a file of weights, which ``read_weights`` then returns in its ``meta``."""
    content = read_weights(path)
    if path.suffix != ".safetensors":
        return write_weights(path, {**content, "meta": content["meta"] | meta})
    from safetensors.torch import save

    text = base64.b64encode(save(meta)).decode()
    with staged(path) as scratch:
        scratch.write_bytes(save(content, {"format": "pt", _META: text}))
