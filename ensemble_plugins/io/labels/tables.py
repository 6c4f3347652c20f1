"""A table of images and labels with a header, as a spreadsheet or a script saves it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ensemble_plugins.io.images import EXTENSIONS
from ensemble_plugins.io.rows import Row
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
_DELIMITERS = ",;\t|"
_TITLE_LINES = 30


class Entry(NamedTuple):
    """One row. All but the image's ``name`` may be empty."""

    row: Row
    name: str
    label: str
    part: str = ""
    group: str = ""
    camera: str = ""


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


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


def find_header(text: str, columns: Columns) -> Header | None:
    """Return the first line that names the images' and labels' columns. A title may precede it."""
    for number, line in enumerate(islice(io.StringIO(text), _TITLE_LINES), 1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            if _places("path", cells, columns) and _places("label", cells, columns):
                return Header(number, delimiter, [cell.strip() for cell in cells])
    return None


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


def _roles(path: Path, header: Header, columns: Columns) -> dict[str, int]:
    roles = {}
    for role in _HEADERS:
        places = _places(role, header.cells, columns)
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


def several_labels(row: Row, labels: str) -> ValueError:
    return ValueError(
        f"{row.path}, line {row.line}: one image has several labels ({labels}), and these commands "
        "take one. For multi-label data, use the snippet for your own loop in docs/timm.md, "
        "with BCE as its criterion"
    )


def refuse_lists_of_labels(entries: list[Entry], header: str = "") -> None:
    """Refuse cells such as ``cat|dog``. A single name may hold the same separators."""
    first = {entry.label: entry.row for entry in reversed(entries)}
    is_plural = _plain(header) in ("labels", "classes", "tags")
    # Two words may well be a name, as "orange juice" is beside "orange" and "juice".
    rules = (r"\s*[|;]\s*", any, 1), (r"\s*,\s*", all, 1), (r"\s+", all, 1 if is_plural else 3)
    for separator, enough, least in rules:
        words = {label: re.split(separator, re.sub(r"[][\"']", "", label)) for label in first}
        counts = Counter(word for own in words.values() for word in set(own))
        known = {own[0] for own in words.values() if len(own) == 1}
        if is_plural and (known or separator != r"\s+"):
            known |= {word for word, count in counts.items() if count > 1}
        lists = [k for k, own in words.items() if own[1:] and enough(w in known for w in own)]
        if len(lists) >= least:
            raise several_labels(first[lists[-1]], repr(lists[-1]))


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


def read_table(path: Path, text: str, header: Header, columns: Columns) -> list[Entry]:
    rows = list(_rows(path, text, header))
    roles = _roles_by_content(path, header, [cells for _, cells in rows], columns)
    entries, width = [], len(header.cells)
    for row, cells in rows:
        if len(cells) <= max(roles["path"], roles["label"]) or any(cells[width:]):
            raise row.error(f"a path and a label in {width} columns")
        named = {role: cells[place] for role, place in roles.items() if place < len(cells)}
        if not named["path"]:
            raise row.error(f"an image's name under {header.cells[roles['path']]!r}")
        facts = (named.get(role, "") for role in ("label", "split", "group", "camera"))
        entries.append(Entry(row, named["path"], *facts))
    refuse_lists_of_labels(entries, header.cells[roles["label"]])
    # A column called `set` may be about something else.
    has_splits = "split" in roles and (
        "split" in columns
        or _plain(header.cells[roles["split"]]) == "split"
        or any(split_named(entry.part) for entry in entries)
    )
    for entry in entries if has_splits else ():
        if entry.label and not split_named(entry.part):
            names = ", ".join([*SPLIT_NAMES, *SIDES])
            raise entry.row.error(
                f"one of {names} under {header.cells[roles['split']]!r} "
                "(--columns split= turns that column off)"
            )
    return [entry._replace(part=split_named(entry.part) or "") for entry in entries]
