"""Telling whether the rows of a data set give each image one label or several, and which."""

import ast
import json
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Literal

from ensemble_plugins.io.labels.entries import Entry, is_missing
from ensemble_plugins.io.labels.indicators import as_vectors
from ensemble_plugins.io.spelling import tidy

MultiLabel = bool | Literal["never"] | None
"""``--multi-label`` or ``--no-multi-label``, None to tell from the rows, or a job with no say."""

_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_BARS, _COMMAS, _SIGNS, _SPACES = r"[|;]", r",", r"[/+&]", r"\s+"
_DOUBTFUL = {"None", "undefined", "?"}  # a missing value among numbers, and otherwise a fair name
_PLURAL = re.compile(r".*(labels|classes|tags|genres?|categories|ids)", re.IGNORECASE)
_RARE = 0.1  # a smaller share of images with several labels may be slips of the pen


def _without_missing(entries: list[Entry], skipped: list[str]) -> list[Entry]:
    """Blank the cells such as ``NA``, unless a folder has that name too."""
    names = {entry.label for entry in entries} - {""}
    marks = {*filter(is_missing, names)}
    if (others := names - marks - _DOUBTFUL) and all(tidy(n).isdecimal() for n in others):
        marks |= names & _DOUBTFUL
    for name in sorted(names & _DOUBTFUL - marks):
        warnings.warn(f"{name!r} is read as a class: if it means no label, write NA", stacklevel=1)
    marks -= {e.label for e in entries if marks and e.label in PureWindowsPath(e.name).parts}
    if not (blanked := [entry for entry in entries if entry.label in marks]):
        return entries
    codes = [name for name in names - marks if re.fullmatch("[A-Za-z]{2}", name)]
    for entry in blanked if 2 * len(codes) > len(names - marks) else ():
        if len(entry.label) == 2:
            raise ValueError(
                f"{entry.row.path}, line {entry.row.line}: {entry.label!r} could be a missing "
                f"value, or a class like {min(codes)!r}: empty the cell, or rename the class"
            )
    first = blanked[0].row
    skipped.append(
        f"labels read as missing ({len(blanked):,}): {', '.join(sorted(marks))}, first on line "
        f"{first.line} of {first.path}"
    )
    return [entry._replace(label="") if entry.label in marks else entry for entry in entries]


def _split(cell: str, separator: str) -> list[str]:
    return [word for part in re.split(separator, cell) if (word := part.strip().strip("\"'"))]


def _ticked_keys(cell: str) -> list[str] | None:
    """Read a dictionary such as ``{"cat": 1, "dog": 0}``."""
    for parse in json.loads, ast.literal_eval:
        with suppress(AttributeError, RecursionError, SyntaxError, TypeError, ValueError):
            if {*(said := parse(cell)).values()} <= {0, 1}:
                return [str(name) for name in said if said[name]]
    return None


def _in_brackets(cell: str, *, is_usual: bool) -> list[str] | None:
    """Read a list as Python, NumPy or JSON writes it. ``[unknown]`` among plain names is one."""
    if not (match := re.fullmatch(r"\[(.*)\]|\((.*)\)|\{(.*)\}|set\(()\)", cell)):
        return None
    if match[3] and (keys := _ticked_keys(cell)) is not None:
        return keys
    inside = match[match.lastindex or 0].replace("np.str_", "")
    if not _QUOTED.sub("", inside).strip("(), \n"):
        return [*filter(str.strip, map(ast.literal_eval, _QUOTED.findall(inside)))]
    separator = "[,;|]" if re.search(r"[^\d\s.]", inside) else _SPACES
    return _split(inside, separator) if is_usual else None


def _lists_by(separator: str, cells: Collection[str], *, is_plural: bool) -> tuple[list[str], bool]:
    """Return the cells that may be lists with this separator, and whether they surely are."""
    words = {cell: _split(cell, separator) for cell in cells}
    counts = Counter(word for own in words.values() for word in set(own))
    alone = {own[0] for own in words.values() if len(own) == 1}
    recurring = {word for word, count in counts.items() if count > 1}
    # In names such as "animal|dog" or "red apple", each word keeps to its place.
    moves = len({(i, w) for own in words.values() for i, w in enumerate(own)}) > len(counts)

    def made_of(known: set[str]) -> list[str]:
        enough = any if separator == _BARS else all
        return [c for c, own in words.items() if own[1:] and enough(w in known for w in own)]

    if separator == _SIGNS:
        return made_of(alone), False
    if separator == _SPACES:  # "orange juice" may well be a name, beside "orange" and "juice"
        if are_numbers := all(map(str.isdecimal, counts)):
            alone = set(counts)
        lists = made_of(alone | recurring if is_plural and (alone or moves) else alone)
        return lists if len(lists) >= (1 if is_plural or are_numbers else 3) else [], False
    if lists := made_of(alone | recurring if is_plural else alone):
        return lists, True
    return made_of(recurring) if moves else [], False


def _several(entry: Entry, labels: object, multi_label: MultiLabel) -> ValueError:
    advice: dict[MultiLabel, str] = {
        "never": "Only a classifier takes several",
        False: "Correct it, or drop --no-multi-label",
        None: "If that is meant, pass --multi-label. If not, correct it, or pass --no-multi-label "
        "where a cell is one name",
    }
    return ValueError(
        f"{entry.row.path}, line {entry.row.line}: one image has several labels, or seems to "
        f"({labels}). {advice[multi_label]}"
    )


def _is_usual(count: int, total: int) -> bool:
    return count >= max(2, _RARE * total)


def _separator(entries: list[Entry], multi_label: MultiLabel, *, is_shown: bool) -> str | None:
    """Return what parts the names in a cell, or None where a cell is one name.

    ``is_shown`` says that the rows give several labels in another way, so a space parts nothing.
    """
    first = {entry.label: entry for entry in reversed(entries) if entry.label}
    is_plural = any(_PLURAL.fullmatch(header) for header in {entry.header for entry in entries})
    for separator in (_BARS, _COMMAS) if is_shown else (_BARS, _COMMAS, _SIGNS, _SPACES):
        lists, is_sure = _lists_by(separator, first, is_plural=is_plural)
        count = sum(bool(re.search(separator, entry.label)) for entry in entries)
        if multi_label is True and (lists if is_shown or separator == _SIGNS else count):
            return separator
        if multi_label is None and is_sure and _is_usual(count, len(entries)):
            return separator
        if lists:
            example = min((first[cell] for cell in lists), key=lambda entry: entry.row.line)
            raise _several(example, repr(example.label), multi_label)
    return None


def _has_several_rows(entries: list[Entry], images: list[Path], multi_label: MultiLabel) -> bool:
    """Whether it is usual for an image to have a row for each of its labels."""
    by_image: dict[Path, dict[str, Entry]] = defaultdict(dict)
    for entry, image in zip(entries, images, strict=True):
        if entry.label and entry.labels is None:
            by_image[image].setdefault(tidy(entry.label), entry)
    repeated = [[*own.values()] for own in by_image.values() if len(own) > 1]
    is_usual = _is_usual(len(repeated), len(by_image))
    if repeated and not (multi_label is True or (multi_label is None and is_usual)):
        first, second, *_ = repeated[0]
        raise _several(second, f"{first.label!r} and {second.label!r}", multi_label)
    return is_usual


def _with_lists(entries: list[Entry]) -> list[Entry]:
    """Read the cells that can only be lists: those in brackets, and rows of 0 and 1."""
    cells = {entry.label for entry in entries} - {""}
    bare = {c: re.sub(r"^(?:tensor|array)\((\[.*\])[^]]*\)$", r"\1", tidy(c)) for c in cells}
    is_usual = all(cell.startswith("[") for cell in bare.values())
    listed = {cell: _in_brackets(bare[cell], is_usual=is_usual) for cell in cells}
    broken = {cell for cell in cells if listed[cell] is None and re.search(r"[\[\]]", cell)}
    if broken and any(own and own[1:] for own in listed.values()):
        row = next(entry.row for entry in entries if entry.label in broken)
        raise row.error("a whole list such as ['a', 'b'], as in the other rows")
    words = {c: _split(c, r"[\s,;|]+") if own is None else own for c, own in listed.items()}
    if vectors := as_vectors([(entry.row, words.get(entry.label, [])) for entry in entries]):
        pairs = zip(entries, vectors, strict=True)
        return [entry._replace(labels=own) if entry.label else entry for entry, own in pairs]
    return [
        entry if (own := listed.get(entry.label)) is None else entry._replace(labels=tuple(own))
        for entry in entries
    ]


def _names(entry: Entry, separator: str | None, known: Collection[str]) -> Sequence[str] | None:
    if entry.labels is not None or not entry.label:
        return entry.labels
    return (
        _split(entry.label, separator) if separator and entry.label not in known else [entry.label]
    )


def _refuse_missing_names(entries: list[Entry], names: list[Sequence[str] | None]) -> None:
    for entry, own in zip(entries, names, strict=True):
        is_list = entry.label and own != [entry.label]
        if is_list and (mark := next(filter(is_missing, own or ()), None)):
            raise ValueError(
                f"{entry.row.path}, line {entry.row.line}: {mark!r} in {entry.label!r} could be a "
                "missing value or a label: remove it, or rename the label"
            )


def with_labels(
    entries: list[Entry],
    images: list[Path],
    multi_label: MultiLabel,
    known: Collection[str],
    skipped: list[str],
) -> list[Entry]:
    """Give the rows one ``label`` each, or else all their image's ``labels``.

    A row that is left with neither is unlabelled.

    Args:
        entries: the rows of all the splits, since one split alone may not show a separator.
        images: each row's image.
        multi_label: what the user has said.
        known: names that are never split.
        skipped: gains a line for the cells that are read as missing.
    """
    written, entries = entries, _without_missing(entries, skipped)
    are_decimals = all(re.fullmatch(r"(-?\d+,0+)?", entry.label) for entry in entries)
    is_literal = multi_label is False or (are_decimals and multi_label is not True)
    entries = entries if is_literal else _with_lists(entries)
    has_lists = any(entry.labels is not None for entry in entries)
    has_rows = _has_several_rows(entries, images, multi_label)
    plain = [entry for entry in entries if entry.labels is None and entry.label not in known]
    is_shown = has_lists or has_rows
    separator = None if is_literal else _separator(plain, multi_label, is_shown=is_shown)
    names = [_names(entry, separator, known) for entry in entries]
    _refuse_missing_names(entries, names)
    odd = [row for row, own in enumerate(names) if own is not None and len(set(own)) != 1]
    if not (odd or has_rows or multi_label is True):
        pairs = zip(entries, names, strict=True)
        return [entry._replace(label=own[0] if own else "", labels=None) for entry, own in pairs]
    if multi_label is False or multi_label == "never":
        raise _several(entries[odd[0]], ", ".join(names[odd[0]] or ["none"]), multi_label)

    # Without [] or 0, only an empty cell can say "none". A split in which no image has a
    # label, such as a competition's test table, is unlabelled.
    labelled = {(e.row.path, e.part) for e, own in zip(entries, names, strict=True) if own}
    merged: dict[Path, set[str]] = {}
    for entry, image, own in zip(written, images, names, strict=True):
        is_said = own is not None or not (entry.label or has_lists)
        if is_said and (entry.row.path, entry.part) in labelled:
            merged.setdefault(image, set()).update(own or ())
    return [
        entry._replace(label="", labels=tuple(merged[image]) if image in merged else None)
        for entry, image in zip(entries, images, strict=True)
    ]
