"""What is installed, what is wrong with it, and the fix."""

import sys
import warnings
from importlib import import_module, metadata

_FORK = ("onedl-mmdetection", "onedl-mmengine")


def _versions(distributions: tuple[str, ...]) -> list[str]:
    """Return those that are installed where Python looks first. Others are never imported."""
    for folder in sys.path:
        found = (metadata.distributions(name=name, path=[folder]) for name in distributions)
        if versions := [f"{item.name} {item.version}" for items in found for item in items]:
            return versions
    return []


def _extra(name: str) -> str:
    if name in ("cli", "mmdet") and _versions(_FORK):  # whose files these extras would overwrite
        name = "onedl"
    return f'in the ensemble-plugins checkout, run `pip install ".[{name}]"`'


# A module, the distributions that provide it, and how to get it.
_NEEDS = {
    "torch": (("torch",), "run `pip install torch`"),
    "torchvision": (("torchvision",), "install the torchvision that matches your torch"),
    "timm": (("timm",), _extra("timm")),
    "pytorch_metric_learning": (("pytorch-metric-learning",), _extra("retrieval")),
    "faiss": (("faiss-cpu", "faiss-gpu"), "run `pip install faiss-cpu` (or faiss-gpu)"),
    "mmengine": (("mmengine", "onedl-mmengine"), _extra("cli")),
    "mmcv": (("mmcv-lite", "mmcv", "onedl-mmcv"), "run `pip install --no-deps mmcv-lite==2.1.0`"),
    "mmdet": (("mmdet", "onedl-mmdetection"), _extra("mmdet")),
    "pkg_resources": (("setuptools",), 'run `pip install "setuptools<81"`'),
    "jinja2": (("jinja2",), _extra("cli")),
    "matplotlib": (("matplotlib",), _extra("cli")),
    "optuna": (("optuna",), _extra("cli")),
    "pytimeparse2": (("pytimeparse2",), _extra("cli")),
    "sklearn": (("scikit-learn",), _extra("cli")),
    "skimage": (("scikit-image",), _extra("cli")),
    "onnx": (("onnx",), _extra("onnx")),
    "onnxruntime": (("onnxruntime", "onnxruntime-gpu"), _extra("onnx")),
    "onnxscript": (("onnxscript",), _extra("onnx")),
}


def import_advice(error: ImportError) -> str | None:
    """Return what to do about a failed import, if it is one that this package knows."""
    if "libGL" in str(error) or "libgthread" in str(error):
        return (
            "OpenCV needs desktop libraries that this machine lacks: "
            "run `pip install --force-reinstall --no-deps opencv-python-headless`"
        )
    name = (error.name or "").partition(".")[0]
    if name not in _NEEDS or not isinstance(error, ModuleNotFoundError):
        return None
    whole = "" if _NEEDS[name][1].startswith("run") else ' (or ".[cpu]" for everything)'
    return f"{name} is not installed: {_NEEDS[name][1]}{whole}"


def _check(module: str) -> tuple[str, str]:
    distributions, fix = _NEEDS[module]
    installed = _versions(distributions)
    if len(installed) > 1:
        return "BROKEN", f"{' and '.join(installed)} own the same files: keep one, and reinstall it"
    try:
        with warnings.catch_warnings(action="ignore"):
            import_module(module)
    except Exception as error:  # a mismatched host can raise anything while it is imported
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            return "missing", fix
        advice = import_advice(error) if isinstance(error, ImportError) else None
        if "MMCV==" in str(error):
            advice = "mmdet 3.3 needs mmcv or mmcv-lite 2.1.0: install that version"
        return "BROKEN", advice or f"{error}: {fix}"
    return "ok", ", ".join(installed)


def print_diagnosis() -> int:
    """Print a line for each dependency. Return 1 if one is installed but does not work."""
    states = {}
    for module in _NEEDS:
        if module == "pkg_resources" and _versions(_FORK):
            continue  # only the original mmengine needs it
        states[module], note = _check(module)
        print(f"{states[module]:8}{module:25}{note}")
    if states["mmcv"] == "ok":
        stand_in = "NMS, RoIAlign and focal loss by torchvision"
        kind = stand_in if _versions(("mmcv-lite",)) else "compiled"
        print(f"{'':8}{'mmcv ops':25}{kind}")
    if states["torch"] == "ok":
        print(f"{'':8}{'GPUs':25}{import_module('torch').cuda.device_count()}")
    if states["torch"] == states["mmengine"] == "ok":
        from ensemble_plugins.app.engine.runner.devices import default_device

        print(f"{'':8}{'default device':25}{default_device()}")
    return int("BROKEN" in states.values())
