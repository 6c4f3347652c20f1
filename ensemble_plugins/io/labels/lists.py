"""Files that list images with their labels: a table with a header, or a list without one."""

import csv
import re
from collections import defaultdict
from pathlib import Path

from ensemble_plugins.io.images import EXTENSIONS
from ensemble_plugins.io.labels import tables
from ensemble_plugins.io.labels.entries import Entry
from ensemble_plugins.io.labels.indicators import as_vectors
from ensemble_plugins.io.labels.tables import Columns, Table
from ensemble_plugins.io.rows import Row, read_text
from ensemble_plugins.io.split_names import split_named

_ENDING = "(?:" + "|".join(map(re.escape, sorted(EXTENSIONS))) + ")"
# A path may hold spaces and commas, so it is its extension that says where it ends.
_LIST_ROW = re.compile(rf'("?)(.+?{_ENDING}) *\1(?: *([,;\t])|\s)\s*(.*)', re.IGNORECASE)
_FIRST_LINE = re.compile(r"^(?!\"?sep=).*[^\s,;].*$", re.MULTILINE)
_EXPECTED_FIRST = (
    "a header such as path,label (--columns path=HEADER,label=HEADER names others), "
    "or an image's path and then its label"
)


def _first_row(path: Path, text: str) -> Row:
    found = _FIRST_LINE.search(text)
    return (
        Row(path, text.count("\n", 0, found.start()) + 1, found[0].strip())
        if found
        else Row(path, 1, "")
    )


def _split_column(path: Path, rows: list[list[str]]) -> int | None:
    """Return the place, first or last after the path, at which every row names a split."""
    for place in (-1, 0) if all(len(cells) > 1 for cells in rows) else ():
        parts = {split_named(cells[place]) for cells in rows}
        if None not in parts and (len(parts) > 1 or parts == {split_named(path.stem)}):
            return place
    return None


def _could_be_columns(rows: list[list[str]]) -> bool:
    """Whether the words after the paths look like several columns, and not like one name."""
    if len({len(words) for words in rows}) > 1 or len(rows[0]) == 1:
        return False
    after, before = defaultdict(set), defaultdict(set)
    for first, *rest in rows:
        after[first].add(last := " ".join(rest))
        before[last].add(first)
    are_numbers = all(re.fullmatch(r"[\d.\- ]+", last) for last in before)
    varies, recurs = (any(len(s) > 1 for s in sets.values()) for sets in (after, before))
    return all(map(split_named, before)) or (len(after) > 1 and varies and (recurs or are_numbers))


def _without_header(
    path: Path, text: str, columns: Columns, skipped: list[str], *, has_several: bool
) -> list[Entry]:
    named, rows, spaced = [], [], False
    start = _first_row(path, text).line
    for number, line in enumerate(text.split("\n")[start - 1 :], start):
        row = Row(path, number, line.strip(" "))
        if not row.text.strip(",; \t"):
            continue
        if not (match := _LIST_ROW.fullmatch(row.text.lstrip() + " " * has_several)):
            raise row.error("an image's path and then its label")
        _, image, delimiter, rest = match.groups()
        cells = next(csv.reader([rest], delimiter=delimiter or " ", skipinitialspace=True), [])
        cells = [cell.strip() for cell in cells] if delimiter else rest.split()
        while cells and not cells[-1]:
            cells.pop()
        spaced |= not delimiter
        named.append((row, image))
        rows.append(cells)
    labelled = [cells for cells in rows if cells]
    place = _split_column(path, labelled) if labelled and columns.get("split") != "" else None
    parts = [cells.pop(place) if cells and place is not None else "" for cells in rows]
    entries = [
        Entry(row, image, "", split_named(part) or "")
        for (row, image), part in zip(named, parts, strict=True)
    ]
    if vectors := as_vectors([(row, cells) for (row, _), cells in zip(named, rows, strict=True)]):
        return [entry._replace(labels=own) for entry, own in zip(entries, vectors, strict=True)]
    if has_several:
        cells_of = zip(entries, rows, strict=True)
        return [e._replace(label=(" " if spaced else ";").join(cells)) for e, cells in cells_of]
    if spaced and not all(word.isdecimal() for cells in labelled for word in cells):
        if _could_be_columns(labelled):
            raise named[0][0].error(
                "a comma between the columns, or the flag --multi-label, since these words could "
                "be one label or several"
            )
        rows = [[" ".join(cells)] if cells else [] for cells in rows]
    width = next((len(cells) for cells in rows if cells), 0)
    if width > 1:
        skipped.append(f"the columns of {path} after the label")
    for (row, _), cells, part in zip(named, rows, parts, strict=True):
        if cells and len(cells) != width:
            count = width + 1 + bool(part)
            raise row.error(f"{count} columns as in the first row, or the flag --multi-label")
    return [e._replace(label="".join(cells[:1])) for e, cells in zip(entries, rows, strict=True)]


def _labelled_table(path: Path, text: str, columns: Columns) -> Table | None:
    if path.suffix.lower() == ".jsonl":
        table = tables.json_table(path)
    elif header := tables.find_header(text, columns):
        table = tables.csv_table(path, text, header)
    else:
        return None
    return table if tables.holds_labels(table, columns) else None


def has_labels(path: Path, columns: Columns, *, plainly: bool = False) -> bool:
    """Whether a text file is a list of labelled images.

    ``plainly`` asks for more than 0/1 columns or tags, which could be facts of any other kind.
    """
    text = read_text(path)
    if _LIST_ROW.fullmatch(_first_row(path, text).text) and path.suffix.lower() != ".jsonl":
        return True
    if (header := tables.find_header(text, columns)) and tables.names_labels(header.cells, columns):
        return True
    try:
        table = _labelled_table(path, text, columns)
    except ValueError:  # it is refused if it turns out to be needed
        return False
    return table is not None and (not plainly or tables.names_labels(table.header.cells, columns))


def read_list(
    path: Path, columns: Columns, skipped: list[str], *, has_several: bool = False
) -> list[Entry]:
    """With ``has_several``, all that follows the path in a list with no header is labels."""
    text = read_text(path)
    if table := _labelled_table(path, text, columns):
        return tables.read_table(table, columns, skipped)
    first = _first_row(path, text)
    if wanted := [f"{role}={header}" for role, header in columns.items() if header]:
        raise first.error(f"a header with a path and a label, given --columns {','.join(wanted)}")
    if not _LIST_ROW.fullmatch(first.text + " " * has_several) or path.suffix.lower() == ".jsonl":
        raise first.error(_EXPECTED_FIRST)
    return _without_header(path, text, columns, skipped, has_several=has_several)
