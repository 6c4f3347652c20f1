"""Box annotations and detections in the style of PASCAL VOC, which AFW's evaluation shares."""

import math
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ensemble_plugins.io.images import EXTENSIONS
from ensemble_plugins.io.rows import Row, read_rows

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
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


def _is_box(corners: list[float]) -> bool:
    x1, y1, x2, y2 = corners
    return all(map(math.isfinite, corners)) and x1 <= x2 and y1 <= y2


def _read_xml(path: Path, label: str) -> list[list[float]]:
    try:
        objects = ElementTree.parse(path).findall("object")
    except ElementTree.ParseError as error:
        raise ValueError(f"{path} is not valid XML ({error}): correct or remove it") from None
    rows = []
    for number, node in enumerate(objects, 1):
        if node.findtext("name", "").strip() != label:
            continue
        fault = ValueError(f"{path}, object {number}: expected a bndbox with {', '.join(_CORNERS)}")
        try:
            corners = [float(node.findtext(f"bndbox/{key}", "")) for key in _CORNERS]
        except ValueError:
            raise fault from None
        if not _is_box(corners):
            raise fault
        rows.append([*corners, node.findtext("difficult", "").strip() == "1"])
    return rows


def read_annotations(source: Path, label: str) -> dict[str, np.ndarray]:
    """Return each image's rows of x1, y1, x2, y2 and difficult.

    ``source`` is a folder of VOC's XML files, of which the class ``label`` is read, or a text file.
    """
    images: dict[str, list[list[float]]] = {}
    if source.is_dir():
        images = {p.stem: _read_xml(p, label) for p in sorted(source.glob("[!.]*.[xX][mM][lL]"))}
    else:
        for row in read_rows(source):
            name, values = _split(row, (0, 4, 5), _ANNOTATION)
            if values and not (_is_box(values[:4]) and values[4:] in ([], [0], [1])):
                raise row.error(_ANNOTATION)
            images.setdefault(name, []).extend([[*values, 0][:5]] if values else [])
    return {name: np.array(rows, float).reshape(-1, 5) for name, rows in images.items()}


def read_detections(path: Path, images: set[str]) -> dict[str, np.ndarray]:
    """Return the rows of score, x1, y1, x2 and y2 for each of ``images``."""
    found = defaultdict(list)
    for row in read_rows(path):
        name, values = _split(row, (5,), _DETECTION)
        if not _is_box(values[1:]):
            raise row.error(f"{_DETECTION}, with x1 <= x2 and y1 <= y2")
        if name not in images:
            raise row.error("an image that the annotations list")
        found[name].append(values)
    return {name: np.array(found[name]).reshape(-1, 5) for name in images}
