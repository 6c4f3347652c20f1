"""A row of a table or a list, before its image is found."""

import re
from typing import NamedTuple

from ensemble_plugins.io.rows import Row

_MISSING = re.compile(
    r"(?i:#?n/a( n/a)?|n\.a\.?|<na>|#n(a|v|/d)|[<(]?null[>)]?|-?nan|#[a-z/0]+[!?])|NA|na|NaT|\\N"
)


class Entry(NamedTuple):
    """All but the image's ``name`` may be empty."""

    row: Row
    name: str
    label: str
    """The cell as it is written."""
    part: str = ""
    group: str = ""
    camera: str = ""
    labels: tuple[str, ...] | None = None
    """The names in the cell or in the row's 0/1 columns, once they are known to be a list."""
    header: str = ""
    """Of the label's column."""


def is_missing(cell: str) -> bool:
    """Whether a cell is how pandas, R, SQL or a spreadsheet writes that it has no value.

    >>> [is_missing(cell) for cell in ("NA", "#N/A", "nan", "NULL", "#REF!", "Na", "None")]
    [True, True, True, True, True, False, False]
    """
    return bool(_MISSING.fullmatch(cell))
