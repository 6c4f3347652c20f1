"""What is installed, what is wrong with it, and the fix."""

import warnings
from importlib import import_module, metadata


def _extra(name: str) -> str:
    return f'in the ensemble-plugins checkout, run `pip install ".[{name}]"`'


# A module, the distributions that provide it, and how to get it.
_NEEDS = {
    "torch": (("torch",), "run `pip install torch`"),
    "torchvision": (("torchvision",), "install the torchvision that matches your torch"),
    "timm": (("timm",), _extra("timm")),
    "pytorch_metric_learning": (("pytorch-metric-learning",), _extra("retrieval")),
    "faiss": (("faiss-cpu", "faiss-gpu"), "run `pip install faiss-cpu` (or faiss-gpu)"),
    "mmengine": (("mmengine",), _extra("cli")),
    "mmcv": (("mmcv-lite", "mmcv"), "run `pip install mmcv-lite==2.1.0`"),
    "mmdet": (("mmdet",), _extra("mmdet")),
    "pkg_resources": (("setuptools",), 'run `pip install "setuptools<81"`'),
    "jinja2": (("jinja2",), _extra("cli")),
    "matplotlib": (("matplotlib",), _extra("cli")),
    "optuna": (("optuna",), _extra("cli")),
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


def _versions(distributions: tuple[str, ...]) -> list[str]:
    found = (next(iter(metadata.distributions(name=name)), None) for name in distributions)
    return [f"{item.name} {item.version}" for item in found if item]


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
        states[module], note = _check(module)
        print(f"{states[module]:8}{module:25}{note}")
    if states["mmcv"] == "ok":
        kind = "compiled" if _versions(("mmcv",)) else "NMS, RoIAlign and focal loss by torchvision"
        print(f"{'':8}{'mmcv ops':25}{kind}")
    if states["torch"] == "ok":
        print(f"{'':8}{'GPUs':25}{import_module('torch').cuda.device_count()}")
    return int("BROKEN" in states.values())
