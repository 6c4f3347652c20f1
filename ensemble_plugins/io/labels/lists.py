"""Files that list images with their labels: a CSV with a header, or a list without one."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from ensemble_plugins.io.images import EXTENSIONS, require_images
from ensemble_plugins.io.rows import Row, read_text

_ENDING = "(?:" + "|".join(map(re.escape, sorted(EXTENSIONS))) + ")"
# A path may hold spaces and commas, so it is its extension that says where it ends.
_LIST_ROW = re.compile(rf'("?)(.+?{_ENDING}) *\1(?: *([,;\t])|\s)\s*(\S.*)', re.IGNORECASE)
_EXPECTED_FIRST = "the header path,label, or an image's path and then its label"


def _cells(path: Path, text: str, delimiter: str) -> list[tuple[Row, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return [
            (Row(path, reader.line_num, delimiter.join(cells)), [cell.strip() for cell in cells])
            for cells in reader
            if "".join(cells).strip()
        ]
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from None


def _first_line(text: str) -> str:
    found = re.search(r"^.*[^\s,;].*$", text, re.MULTILINE)
    return found[0].strip() if found else ""


def _delimiter(line: str) -> str:
    # Spreadsheets save with the separator of their locale.
    return max(",;\t", key=line.count)


def _is_header(line: str) -> bool:
    return {"path", "label"} <= {cell.strip(' "') for cell in re.split("[,;\t]", line.lower())}


def _under_header(path: Path, text: str) -> Iterator[tuple[Row, str, str]]:
    (top, first), *body = _cells(path, text, _delimiter(_first_line(text)))
    header = [cell.lower() for cell in first]
    if header.count("path") != 1 or header.count("label") != 1:
        raise top.error("the header path,label")
    for row, cells in body:
        named = dict(zip(header, cells, strict=False))
        if not named.get("path") or not named.get("label") or any(cells[len(header) :]):
            raise row.error(f"a path and a label in {len(header)} columns")
        yield row, named["path"], named["label"]


def _without_header(path: Path, text: str, skipped: list[str]) -> Iterator[tuple[Row, str, str]]:
    columns = None
    for number, line in enumerate(text.split("\n"), 1):
        row = Row(path, number, line.strip())
        if not row.text.strip(",; \t"):
            continue
        if not (match := _LIST_ROW.fullmatch(row.text)):
            raise row.error("an image's path and then its label" if columns else _EXPECTED_FIRST)
        _, image, delimiter, rest = match.groups()
        if delimiter:
            cells = next(csv.reader([rest], delimiter=delimiter, skipinitialspace=True))
        elif all(word.isdecimal() for word in rest.split()):
            cells = rest.split()
        else:
            cells = [" ".join(rest.split())]
        while cells and not cells[-1].strip():
            cells.pop()
        if not cells or not cells[0].strip():
            raise row.error("a label after the path")
        if columns is None and len(cells) > 1:
            skipped.append(f"the columns of {path} after the second, which is the label")
        columns = columns or len(cells)
        if len(cells) != columns:
            raise row.error(f"{columns + 1} columns, as in the first row")
        yield row, image, cells[0]


def is_list(path: Path) -> bool:
    """Whether a text file starts as a list of labelled images does."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        line = _first_line(file.read(4096))
    return _is_header(line) or bool(_LIST_ROW.fullmatch(line))


def read_list(path: Path, skipped: list[str]) -> dict[Path, str]:
    """Return each image's label. Paths are relative to the list."""
    text = read_text(path)
    headed = _is_header(_first_line(text))
    rows = _under_header(path, text) if headed else _without_header(path, text, skipped)
    labels: dict[Path, str] = {}
    for row, name, label in rows:
        image = path.parent / name.replace("\\", "/")
        if image in labels:
            raise row.error("each image once")
        labels[image] = label
    require_images(labels, path)
    return labels
