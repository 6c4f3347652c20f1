"""Running a host's own script with the plugins active."""

import ast
import runpy
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from ensemble_plugins.io.shipped import mmdet_folder


def _locate(script: str) -> Path:
    path = Path(script)
    if script.startswith("mmdet::"):
        path = mmdet_folder("tools") / script.removeprefix("mmdet::")
    if not path.is_file():
        raise FileNotFoundError(f"no script at {path}: check the path")
    return path


def _imported_packages(path: Path) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except SyntaxError as error:
        raise ValueError(f"{path} is not a Python script ({error})") from None
    names = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {name.partition(".")[0] for name in names}


def run_script(script: str, arguments: Sequence[str]) -> None:
    """Activate the plugin of each host that the script imports, then run it as Python would."""
    path = _locate(script)
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    packages = _imported_packages(path)
    # A script that names no host may reach one through its own modules.
    packages = packages & {"timm", "mmdet"} or set(filter(find_spec, ("timm", "mmdet")))
    if "timm" in packages:
        import_module("ensemble_plugins.classification.host.substitution").substitute_tasks()
    with ExitStack() as stack:
        if "mmdet" in packages:
            import_module("ensemble_plugins.detection")
            loading = import_module("ensemble_plugins.engine.checkpoints.mmengine_loader")
            stack.enter_context(loading.opening_runner_checkpoints())
        runpy.run_path(str(path), run_name="__main__")
