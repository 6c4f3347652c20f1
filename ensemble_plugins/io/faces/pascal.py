"""Box annotations and detections in the style of PASCAL VOC, which AFW's evaluation shares."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ensemble_plugins.io.boxes.voc import is_box, parse_xml, read_objects
from ensemble_plugins.io.faces.scored import MAX_BOX_DETECTIONS, check_scored
from ensemble_plugins.io.images import EXTENSIONS
from ensemble_plugins.io.rows import Row, read_text

_ANNOTATION = "an image's name, alone or with x1, y1, x2, y2 and perhaps 1 for a difficult object"
_DETECTION = "an image's name, a score, x1, y1, x2 and y2"


def _split(row: Row, counts: tuple[int, ...], expected: str) -> tuple[str, list[float]]:
    name, *rest = row.text.split(maxsplit=1)
    try:
        values = Row(row.path, row.line, "".join(rest)).numbers(counts, expected)
    except ValueError:
        raise row.error(expected) from None
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in EXTENSIONS else name, values


def _rows(path: Path) -> Iterator[Row]:
    """Yield the rows one by one, since all of them as objects would take ten times the file."""
    for number, line in enumerate(re.finditer(r".*\n?", read_text(path)), 1):
        if text := line[0].strip():
            yield Row(path, number, text)


def _read_xml(path: Path, label: str) -> list[list[float]]:
    return [[*each.box, each.crowd] for each in read_objects(parse_xml(path), path, label)]


def read_annotations(source: Path, label: str) -> dict[str, np.ndarray]:
    """Return each image's rows of x1, y1, x2, y2 and difficult.

    ``source`` is a folder of VOC's XML files, of which the class ``label`` is read, or a text file.
    """
    images: dict[str, list[list[float]]] = {}
    if source.is_dir():
        images = {p.stem: _read_xml(p, label) for p in sorted(source.glob("[!.]*.[xX][mM][lL]"))}
    else:
        check_scored([source])
        for row in _rows(source):
            name, values = _split(row, (0, 4, 5), _ANNOTATION)
            if values and not (is_box(values[:4]) and values[4:] in ([], [0], [1])):
                raise row.error(_ANNOTATION)
            images.setdefault(name, []).extend([[*values, 0][:5]] if values else [])
    return {name: np.array(rows, float).reshape(-1, 5) for name, rows in images.items()}


def read_detections(path: Path, images: set[str]) -> dict[str, np.ndarray]:
    """Return the rows of score, x1, y1, x2 and y2 for each of ``images``."""
    check_scored([path], MAX_BOX_DETECTIONS)
    found: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for row in _rows(path):
        name, values = _split(row, (5,), _DETECTION)
        if not is_box(values[1:]):
            raise row.error(f"{_DETECTION}, with x1 <= x2 and y1 <= y2")
        if name not in images:
            raise row.error("an image that the annotations list")
        found[name].extend(values)
    return {name: np.array(found.pop(name, ())).reshape(-1, 5) for name in images}
