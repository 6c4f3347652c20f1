"""MATLAB annotation files."""

from pathlib import Path
from typing import Any

from scipy.io import loadmat


def read_variables(path: Path, *names: str) -> list[Any]:
    """Return the named variables of a ``.mat`` file."""
    if not path.is_file():
        raise FileNotFoundError(f"no file at {path}: check the path and the folder's layout")
    try:
        content = loadmat(path, variable_names=names)
        return [content[name] for name in names]
    except Exception as error:  # SciPy has no one exception for a damaged file
        raise ValueError(
            f"{path} is not a MATLAB file with {', '.join(names)} ({error!r}): download it again"
        ) from None
