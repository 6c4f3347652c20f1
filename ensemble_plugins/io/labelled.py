"""Images with one label each: a folder per class, or a CSV of path and label."""

import csv
import io
import random
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ensemble_plugins.io.images import is_hidden, list_images, require_folder, require_images
from ensemble_plugins.io.rows import Row, read_text


class Sample(NamedTuple):
    path: Path
    label: str
    query: bool = True
    """In a retrieval test, whether the image is searched for."""
    gallery: bool = True
    """In a retrieval test, whether the image can be found."""


def _label(text: str) -> str:
    # macOS stores an accented letter as two code points, other systems as one.
    return unicodedata.normalize("NFC", text.strip())


def class_names(samples: Iterable[Sample]) -> list[str]:
    return sorted({sample.label for sample in samples})


def read_labelled(source: Path) -> list[Sample]:
    """Read a CSV file or a folder per class. A class without images is left out."""
    samples = _read_csv(source) if source.is_file() else _read_folders(source)
    if not samples:
        raise ValueError(
            f"{source} holds no labelled images: "
            "give a folder of images per class, or a CSV with the columns path and label"
        )
    return samples


def _read_folders(root: Path) -> list[Sample]:
    require_folder(root)
    folders = [path for path in sorted(root.iterdir()) if path.is_dir()]
    return [
        Sample(path, _label(folder.name))
        for folder in folders
        if not is_hidden(folder.name)
        for path in list_images(folder)
    ]


def _read_csv(path: Path) -> list[Sample]:
    text = read_text(path)
    # Spreadsheets save with the separator of their locale.
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, row) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from None
    if not rows:
        return []
    (line, first), *body = rows
    header = [cell.strip().lower() for cell in first]
    if header.count("path") != 1 or header.count("label") != 1:
        raise Row(path, line, ",".join(first)).error("the header path,label")
    samples: dict[Path, Sample] = {}
    for line, cells in body:
        row = Row(path, line, ",".join(cells))
        named = dict(zip(header, map(str.strip, cells), strict=False))
        if not named.get("path") or not named.get("label") or any(cells[len(header) :]):
            raise row.error(f"a path and a label in {len(header)} columns")
        image = path.parent / named["path"].replace("\\", "/")
        if image in samples:
            raise row.error("each image once")
        samples[image] = Sample(image, _label(named["label"]))
    require_images(samples, path)
    return list(samples.values())


def hold_out(samples: list[Sample], share: float) -> tuple[list[Sample], list[Sample]]:
    """Set aside ``share`` of each class, the same images every time.

    Every class keeps an image, and one that has two or more gives up at least one.
    """
    by_class = defaultdict(list)
    for sample in sorted(samples):
        by_class[sample.label].append(sample)
    held: set[Sample] = set()
    for label, group in by_class.items():
        count = min(len(group) - 1, max(1, round(share * len(group))))
        held.update(random.Random(label).sample(group, count))
    return [s for s in samples if s not in held], [s for s in samples if s in held]
