"""A table of images and labels with a header, as a spreadsheet or a script saves it."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ensemble_plugins.io.images import EXTENSIONS
from ensemble_plugins.io.labels.entries import Entry, is_missing
from ensemble_plugins.io.labels.indicators import indicator_columns, ticked, truth
from ensemble_plugins.io.rows import Row, read_rows
from ensemble_plugins.io.split_names import SIDES, SPLIT_NAMES, split_named

Columns = Mapping[str, str | None]
"""The header of each role in ``_HEADERS``. An empty one turns that column off."""

# For each role, tiers of usual headers. Two of one tier are ambiguous, but for the path's.
_HEADERS = {
    "path": (
        *("path", "filepath", "imagepath", "imgpath", "filename", "fname", "file", "image", "img"),
        *("imagefile", "imagename", "imgname", "imageid", "imgid", "id"),
    ),
    "label": ("label", "labels class classes classname labelname category target", "classid"),
    "split": ("split", "set subset partition"),
    "group": ("group groupid",),
    "camera": ("cameraid", "camid", "camera", "cam"),
}
_IDENTITIES = ("identity", "personid", "vehicleid", "pid")
"""Further headers of the label, in a table with cameras."""
_LISTS = ("tags", "genres", "genre", "categories", "findinglabels", "attributeids", "tag")
"""Further headers of the label, in a table with no 0/1 columns."""
_VERDICTS = ("confidence", "present", "value")
"""Where an image has a row for each label, a column that says whether it has that label."""
_DELIMITERS = ",;\t|"
_TITLE_LINES = 30


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


class Table(NamedTuple):
    path: Path
    header: Header
    rows: list[tuple[Row, list[str]]]


def parse_columns(given: str | Columns | None) -> dict[str, str]:
    """Read ``path=image_id,label=species``, or a dictionary of the same."""
    if isinstance(given, str):
        items = re.split(r",\s*(?=\w+\s*=)", given)
        if not all("=" in item for item in items):
            raise ValueError(f"--columns takes the form path=HEADER,label=HEADER, got {given!r}")
        given = dict(item.split("=", 1) for item in items)
    columns = {role.strip(): str(header or "").strip() for role, header in (given or {}).items()}
    if odd := sorted(columns.keys() - _HEADERS.keys()):
        raise ValueError(f"--columns cannot name {odd[0]!r}: choose from {', '.join(_HEADERS)}")
    return columns


def _plain(header: str) -> str:
    return re.sub(r"[\s_.\-]", "", header.casefold())


def _places(role: str, cells: list[str], columns: Columns) -> list[int]:
    """Return the columns that could have this role."""
    taken = {_plain(header) for other, header in columns.items() if header and other != role}
    tiers = [_plain(columns[role] or "")] if role in columns else _HEADERS[role]
    if role == "label" and role not in columns and _places("camera", cells, {}):
        tiers = [*tiers, *_IDENTITIES]
    names = [*map(_plain, cells)]
    found = (
        [i for i, n in enumerate(names) if n in tier.split() and n not in taken] for tier in tiers
    )
    return next(filter(None, found), [])


def _named_indicators(cells: list[str], columns: Columns) -> list[int]:
    """Return the columns of ``label=A+B+C`` or ``label=FIRST:LAST``."""
    given, names = columns.get("label") or "", [*map(_plain, cells)]
    for separator in "+:" if _plain(given) not in names else "":
        words = [*map(_plain, given.split(separator))]
        if words[1:] and set(words) <= set(names):
            places = [*map(names.index, words)]
            return places if separator == "+" else [*range(min(places), max(places) + 1)]
    return []


def names_labels(cells: list[str], columns: Columns) -> bool:
    """Whether a header plainly has a column of labels, whatever the cells below it hold."""
    return bool(_places("label", cells, columns) or _named_indicators(cells, columns))


def find_header(text: str, columns: Columns) -> Header | None:
    """Return the line that names the images' column, and if any does, the labels' too.

    A title may precede it.
    """
    found = []
    for number, line in enumerate(islice(io.StringIO(text), _TITLE_LINES), 1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            if _places("path", cells, columns):
                found.append(Header(number, delimiter, [cell.strip() for cell in cells]))
                if names_labels(cells, columns):
                    return found[-1]
    return max(found, key=lambda header: sum(map(bool, header.cells)), default=None)


def _rows(path: Path, text: str, header: Header) -> Iterator[tuple[Row, list[str]]]:
    lines = islice(io.StringIO(text), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if any(cells) and cells != header.cells:  # as where two tables were joined
                yield Row(path, header.line + reader.line_num, header.delimiter.join(raw)), cells
    except csv.Error as error:
        raise ValueError(f"{path}, line {header.line + reader.line_num}: {error}") from None


def csv_table(path: Path, text: str, header: Header) -> Table:
    return Table(path, header, list(_rows(path, text, header)))


def _as_cell(value: Any) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)


def json_table(path: Path) -> Table:
    """Read a JSON object on each line, as in Hugging Face's ``metadata.jsonl``."""
    records = []
    for row in read_rows(path):
        try:
            records.append((row, {**json.loads(row.text)}))
        except (RecursionError, TypeError, ValueError):
            raise row.error("a JSON object") from None
    keys = [*dict.fromkeys(key for _, record in records for key in record)]
    rows = [(row, [_as_cell(record.get(key)) for key in keys]) for row, record in records]
    return Table(path, Header(1, ",", keys), rows)


def _roles(path: Path, header: Header, columns: Columns) -> dict[str, int]:
    roles = {}
    for role in _HEADERS:
        places = _places(role, header.cells, columns)
        if role == "label" and _named_indicators(header.cells, columns):
            continue
        if len(places) > 1 or (columns.get(role) and not places):
            names = " and ".join(repr(header.cells[place]) for place in places)
            fault = f"{names} could both be" if places else f"{columns[role]!r} is missing as"
            raise ValueError(
                f"{path}, line {header.line}: {fault} the {role} column. "
                f"Pass --columns {role}=HEADER with one of {', '.join(header.cells)[:200]}"
            )
        if places:
            roles[role] = places[0]
    return roles


def _roles_by_content(
    path: Path, header: Header, rows: list[list[str]], columns: Columns
) -> dict[str, int]:
    """Return the roles, with those that a spare column shows by its cells alone."""
    roles = _roles(path, header, columns)
    spare = {
        place: [cells[place] for cells in rows if place < len(cells) and cells[place]]
        for place in range(len(header.cells))
        if place not in roles.values()
    }
    if "path" not in columns and _plain(header.cells[roles["path"]]) == "id":  # perhaps a counter
        files = [
            p
            for p, own in spare.items()
            if own and all(Path(c).suffix.lower() in EXTENSIONS for c in own)
        ]
        roles["path"] = next(iter(files), roles["path"])
    if "split" not in roles and "split" not in columns:
        for place, own in spare.items():
            if None not in (parts := {*map(split_named, own)}) and len(parts) > 1:
                roles.setdefault("split", place)
    return roles


def _label_columns(table: Table, columns: Columns) -> tuple[dict[str, int], list[int]]:
    """Return the roles, and the 0/1 columns of a table in which no one column is the label."""
    cells, width = table.header.cells, len(table.header.cells)
    rows = [own + [""] * (width - len(own)) for _, own in table.rows]
    roles = _roles_by_content(table.path, table.header, rows, columns)
    if "label" in roles or "label" in columns:
        return roles, _named_indicators(cells, columns)
    spare = {place: cell for place, cell in enumerate(cells) if place not in roles.values()}
    if indicators := indicator_columns(spare, rows):
        return roles, indicators
    lists = [place for name in _LISTS for place in spare if _plain(spare[place]) == name]
    return roles | ({"label": lists[0]} if lists else {}), []


def holds_labels(table: Table, columns: Columns) -> bool:
    if not _places("path", table.header.cells, columns):
        return False
    if names_labels(table.header.cells, columns):
        return True
    roles, indicators = _label_columns(
        table, {"path": columns["path"]} if "path" in columns else {}
    )
    return "label" not in columns and bool(indicators or "label" in roles)


def _without_denied(table: Table, entries: list[Entry]) -> list[Entry]:
    """Take the label from each row that says that its image lacks it."""
    places = [i for i, cell in enumerate(table.header.cells) if _plain(cell) in _VERDICTS]
    if not places or len({entry.name for entry in entries}) == len(entries):
        return entries
    said = [truth("".join(cells[places[0] : places[0] + 1])) for _, cells in table.rows]
    if None in said:
        return entries
    pairs = zip(entries, said, strict=True)
    return [entry if has else entry._replace(label="", labels=()) for entry, has in pairs]


def read_table(table: Table, columns: Columns, skipped: list[str]) -> list[Entry]:
    (path, header, rows), (roles, indicators) = table, _label_columns(table, columns)
    entries, width = [], len(header.cells)
    for row, cells in rows:
        if len(cells) <= max(roles["path"], roles.get("label", 0)) or any(cells[width:]):
            raise row.error(f"a path and a label in {width} columns")
        named = {role: cells[place] for role, place in roles.items() if place < len(cells)}
        if not named["path"]:
            raise row.error(f"an image's name under {header.cells[roles['path']]!r}")
        if is_missing(named.get("camera", "")):
            del named["camera"]
        label, part, group, camera = (
            named.get(r, "") for r in ("label", "split", "group", "camera")
        )
        title = _plain(header.cells[roles["label"]]) if "label" in roles else ""
        entries.append(Entry(row, named["path"], label, part, group, camera, header=title))
    if indicators and rows:
        names = [header.cells[place] for place in indicators]
        ticks = [(row, ["".join(cells[p : p + 1]) for p in indicators]) for row, cells in rows]
        sets = ticked(names, ticks)
        entries = [entry._replace(labels=own) for entry, own in zip(entries, sets, strict=True)]
        used = {name for own in sets for name in own or ()}
        others = [
            c for p, c in enumerate(header.cells) if p not in roles.values() and c not in used
        ]
        if others := [*filter(None, others)]:
            skipped.append(f"the columns of {path} that give no label: {', '.join(others)[:200]}")
    else:
        entries = _without_denied(table, entries)
    # A column called `set` may be about something else.
    has_splits = "split" in roles and (
        "split" in columns
        or _plain(header.cells[roles["split"]]) == "split"
        or any(split_named(entry.part) for entry in entries)
    )
    for entry in entries if has_splits else ():
        is_labelled = entry.labels is not None or (entry.label and not is_missing(entry.label))
        if is_labelled and not split_named(entry.part):
            known = ", ".join([*SPLIT_NAMES, *SIDES])
            raise entry.row.error(
                f"one of {known} under {header.cells[roles['split']]!r} "
                "(--columns split= turns that column off)"
            )
    return [entry._replace(part=split_named(entry.part) or "") for entry in entries]
