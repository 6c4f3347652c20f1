"""Writing an export's folder, with copies of the little code that mmdet lacks to run it."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

import ensemble_plugins
from ensemble_plugins.app.engine.checkpoints.checkpoint import (
    FORMAT_VERSION,
    Checkpoint,
    config_text,
)
from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.detection.teaching import kind_of
from ensemble_plugins.io.weights import write_weights

WEIGHTS = "model.pth"
_SOURCES = Path(ensemble_plugins.__file__).parent
_OPS, _TIMM, _ACF = "mmcv_lite_ops", "timm_backbone", "acf_detector"
_TILED = "tiled_detector"
_ACF_MODULES = {
    "core": ("bfloat16", "checks", "grid"),
    "detection/acf": (
        *("channels", "detector", "loss", "network"),
        *("pyramid", "refiner", "shapes", "templates"),
    ),
}
_ACF_INIT = f'''"""The face detector. Importing this registers it with mmdet."""

from mmdet.registry import MODELS

if "ACFDetector" not in MODELS.module_dict:
    from {_ACF} import detector, refiner
'''
# An import statement would make mmengine read the file as another kind of config, and its
# fileDirname template would paste the folder's name into the code, quotes and all.
_FIND_MODULES = """# custom_imports names modules that lie beside this file.
__import__("sys").path.append(
    __import__("os").path.dirname(__import__("inspect").currentframe().f_code.co_filename)
)
"""


def _source(name: str) -> str:
    return (_SOURCES / f"{name}.py").read_text("utf-8")


def _code_for(model: dict[str, Any]) -> dict[str, str]:
    """Return the text of each file that the model needs, in the order of import."""
    kinds = {kind_of(node) for node in nested_dicts(model)}
    files = {f"{_OPS}.py": _source("detection/host/mmcv_ops") + "\n\nprovide()\n"}
    if "TimmBackbone" in kinds:
        files[f"{_TIMM}.py"] = _source("detection/backbone")
    if "TiledDetector" in kinds:
        files[f"{_TILED}.py"] = _source("detection/tiled")
    if "ACFDetector" in kinds:
        files[f"{_ACF}/__init__.py"] = _ACF_INIT
        for package, names in _ACF_MODULES.items():
            for name in names:
                text = _source(f"{package}/{name}")
                text = re.sub(r"ensemble_plugins\.(core|detection\.acf)", _ACF, text)
                files[f"{_ACF}/{name}.py"] = text
    return files


def _as_text(config: dict[str, Any], imports: list[str], optional: bool) -> str:
    custom = {"custom_imports": {"imports": imports, "allow_failed_imports": optional}}
    return config_text(custom | config if imports else config)


def write_export(
    folder: Path, config: dict[str, Any], classes: list[str], weights: dict[str, Tensor]
) -> Checkpoint:
    """Write ``config.py``, ``model.pth`` and the code that they need, and read the weights back."""
    files = _code_for(config["model"])
    modules = list(dict.fromkeys(Path(Path(name).parts[0]).stem for name in files))
    # With compiled mmcv, a detector of mmdet's own parts needs the config and the weights alone.
    files["config.py"] = _FIND_MODULES + _as_text(config, modules, optional=modules == [_OPS])
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    # The config inside the weights cannot know their folder, so it takes whatever is at hand.
    at_hand = ["ensemble_plugins.detection" if name == _ACF else name for name in modules[1:]]
    text = _as_text(config, at_hand, optional=True)
    meta = {"cfg": text, "format_version": FORMAT_VERSION, "dataset_meta": {"classes": classes}}
    write_weights(folder / WEIGHTS, {"meta": meta, "state_dict": weights})
    return Checkpoint.read(folder / WEIGHTS)
