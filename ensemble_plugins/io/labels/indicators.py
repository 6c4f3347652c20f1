"""Labels as one 0/1 column each."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from ensemble_plugins.io.labels.entries import is_missing
from ensemble_plugins.io.rows import Row

_WORDS = {
    **dict.fromkeys(("true", "yes", "t", "y", "x", "✓", "✔", "wahr", "vrai"), 1),
    **dict.fromkeys(("false", "no", "f", "n", "falsch", "faux"), 0),
}
_NO_LABEL = re.compile(r"|unnamed.*|index|k?fold|is.?(train|val|valid|test)", re.IGNORECASE)
_CHOOSE = ", or name the label columns, as in --columns label=FIRST:LAST or label=A+B+C"
_NEARLY_ALL = 0.9

Rows = Sequence[tuple[Row, Sequence[str]]]


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return _WORDS.get(cell.casefold())


def truth(cell: str) -> bool | None:
    """Read a yes or a no, and return None for anything else."""
    return bool(number) if (number := _number(cell)) in (0, 1) else None


def _is_flag(cell: str) -> bool:
    return _number(cell) in (-1, 0, 1)


def _is_digit(cell: str) -> bool:
    """Whether a cell is a flag even with no header to say so, unlike ``x`` or ``no``."""
    return _is_flag(cell) and (not cell.isalpha() or cell.casefold() in ("true", "false"))


def _is_share(cell: str) -> bool:
    return not cell.isalpha() and (number := _number(cell)) is not None and 0 <= number <= 1


def indicator_columns(headers: Mapping[int, str], rows: Sequence[Sequence[str]]) -> list[int]:
    """Return those of the spare columns that are mostly 0 and 1, if there are several.

    A column with a stray value is among them, so that it is refused and not passed over.
    """
    shares = {}
    for place, header in headers.items():
        cells = [own[place] for own in rows if own[place] and not is_missing(own[place])]
        flags = {cell for cell in set(cells) if _is_flag(cell)}
        is_number = any(not cell.isalpha() for cell in flags)
        # Letters alone are as likely to be a code, such as F and M.
        if cells and not _NO_LABEL.fullmatch(header) and (is_number or flags == set(cells)):
            shares[place] = sum(cell in flags for cell in cells) / len(cells)
    found = [place for place, share in shares.items() if share > 0.5]
    return [p for p in shares if found[0] <= p <= found[-1]] if len(found) > 1 else []


def ticked(names: Sequence[str], rows: Rows, advice: str = _CHOOSE) -> list[tuple[str, ...] | None]:
    """Return the names whose cells say yes in each row, or None for a row that says nothing.

    A table that never writes 0 may write -1 or nothing in its place.
    """
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{rows[0][0].path} has two columns for {repeated[0]!r}: keep one")
    values = {cell: truth(cell) for cell in {cell for _, cells in rows for cell in cells}}
    if False not in values.values():
        values |= dict.fromkeys([cell for cell in values if _number(cell) == -1] or [""], False)
    blanks = {cell for cell in values if values[cell] is None and (not cell or is_missing(cell))}
    found: list[tuple[str, ...] | None] = []
    for row, cells in rows:
        said = [values[cell] for cell in cells]
        if blanks.issuperset(cells):
            found.append(None)
        elif None in said:
            name, cell = names[said.index(None)], cells[said.index(None)]
            raise ValueError(
                f"{row.path}, line {row.line}: expected 0 or 1 under {name!r}, found {cell!r}. "
                f"Correct it{advice}"
            )
        else:
            found.append(tuple(name for name, is_set in zip(names, said, strict=True) if is_set))
    return found


def as_vectors(rows: Rows) -> list[tuple[str, ...] | None] | None:
    """Read rows such as ``0 0 1 0``, whose labels are numbered from 0, if the rows are so.

    A stray value, a short row or a row of probabilities is refused, and not read as a class.
    """
    filled = [(row, cells) for row, cells in rows if cells]
    widths = Counter(len(cells) for _, cells in filled)
    if (width := max(widths, key=widths.__getitem__, default=1)) == 1:
        return None
    words = Counter(cell for _, cells in filled for cell in cells)
    flags = sum(count for word, count in words.items() if _is_digit(word))
    firsts = {cells[0] for _, cells in filled}
    are_shares = all(map(_is_share, words)) and not all(map(_is_flag, firsts))
    is_nearly = width > 2 and flags > _NEARLY_ALL * words.total()
    if not (is_nearly or (len(widths) == 1 and (flags == words.total() or are_shares))):
        return None
    for row, cells in filled:
        if len(cells) != width:
            raise row.error(f"{width} values of 0 or 1, as in the other rows")
    found = iter(ticked([*map(str, range(width))], filled, advice=""))
    return [next(found) if cells else None for _, cells in rows]
