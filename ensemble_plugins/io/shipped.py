"""The configs that ship with the package."""

import ast
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
_ROOT = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def shipped_configs() -> dict[str, Path]:
    """Return each config by its name, ``job/stem``, whichever subfolder holds it."""
    paths = _ROOT.glob("[!_]*/**/[!_]*.py")
    return dict(sorted((f"{p.relative_to(_ROOT).parts[0]}/{p.stem}", p) for p in paths))


def describe(config: Path) -> str:
    """Return the first line of a config's docstring."""
    return (ast.get_docstring(ast.parse(config.read_bytes())) or "").partition("\n")[0]


def find_config(name: str) -> Path:
    """Return the config at a path, or the shipped one of that name."""
    found = Path(name) if Path(name).is_file() else shipped_configs().get(name.removesuffix(".py"))
    if found is None:
        raise FileNotFoundError(
            f"no config {name!r}: give a file, or a name that `ensemble-plugins configs` lists"
        )
    return found
