"""Running a host's own script with the plugins active."""

import ast
import runpy
import sys
from collections.abc import Sequence
from contextlib import ExitStack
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
        from ensemble_plugins.classification.host import substitute_tasks

        substitute_tasks()
    with ExitStack() as stack:
        if "mmdet" in packages:
            import ensemble_plugins.detection  # noqa: F401
            from ensemble_plugins.mmengine_patches.config_names import knowing_our_configs
            from ensemble_plugins.mmengine_patches.mmengine_loader import opening_runner_checkpoints

            stack.enter_context(opening_runner_checkpoints())
            stack.enter_context(knowing_our_configs())
        runpy.run_path(str(path), run_name="__main__")
