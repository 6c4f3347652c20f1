"""The configs that ship with the package."""

import ast
from importlib.util import find_spec
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
_ROOT = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
OUR_SCHEME = "ensemble_plugins::"


def shipped_configs() -> dict[str, Path]:
    """Return each config by its name, ``job/stem``, whichever subfolder holds it."""
    paths = _ROOT.glob("[!_]*/**/[!_]*.py")
    return dict(sorted((f"{p.relative_to(_ROOT).parts[0]}/{p.stem}", p) for p in paths))


def describe(config: Path) -> str:
    """Return the first line of a config's docstring."""
    return (ast.get_docstring(ast.parse(config.read_bytes())) or "").partition("\n")[0]


def mmdet_folder(name: str) -> Path:
    """Return the ``configs`` or the ``tools`` that are installed with mmdet."""
    spec = find_spec("mmdet")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(name="mmdet")
    return Path(spec.origin).parent / ".mim" / name


def find_config(name: str) -> Path:
    """Return the file at a path, the shipped config of that name, or mmdet's after ``mmdet::``."""
    if name.startswith("mmdet::"):
        folder = mmdet_folder("configs")
        if not (
            path := folder / f"{name.removeprefix('mmdet::').removesuffix('.py')}.py"
        ).is_file():
            raise FileNotFoundError(f"mmdet has no config {name!r}: see those under {folder}")
        return path
    shipped = shipped_configs().get(name.removeprefix(OUR_SCHEME).removesuffix(".py"))
    found = Path(name) if Path(name).is_file() else shipped
    if found is None:
        raise FileNotFoundError(
            f"no config {name!r}: give a file, or a name that `ensemble-plugins configs` lists"
        )
    return found
