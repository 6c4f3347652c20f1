"""Re-identification sets, whose file names give the identity and the camera."""

import re
from pathlib import Path

from ensemble_plugins.io.images import is_image, walk_files

JUNK = "-1"
"""The identity of boxes that the benchmarks count as neither right nor wrong."""
_NAME = re.compile(r"(-1|\d+)_c(\d+)(?:s\d+)?_", re.IGNORECASE)


def identity_and_camera(path: Path) -> tuple[str, str] | None:
    """Read a name as Market-1501, DukeMTMC-reID and VeRi-776 write it.

    >>> identity_and_camera(Path("0002_c1s1_000451_03.jpg"))
    ('0002', '1')
    """
    match = _NAME.match(path.name)
    return (match[1], str(int(match[2]))) if match else None


def names_identities(folder: Path) -> bool:
    """Whether most of a folder's images are named in that way."""
    named = [bool(identity_and_camera(p)) for p in filter(is_image, walk_files(folder, []))]
    return 2 * sum(named) > len(named)
