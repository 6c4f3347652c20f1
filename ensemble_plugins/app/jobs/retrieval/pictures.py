"""Queries drawn beside their neighbours."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageOps

from ensemble_plugins.io.atomic import staged
from ensemble_plugins.io.images import read_for_display

_SIDE, _BORDER, _MOST_SHOWN = 128, 4, 20


def _tile(path: str, caption: str, colour: str) -> Image.Image:
    tile = Image.new("RGB", (_SIDE, _SIDE), "grey")
    if Path(path).is_file():  # a gallery image may have gone since it was indexed
        tile = ImageOps.pad(read_for_display(Path(path)), tile.size, color="white")
    ImageDraw.Draw(tile).text((3, 3), caption, "white", stroke_width=2, stroke_fill="black")
    return ImageOps.expand(tile, _BORDER, colour)


def contact_sheet(records: Sequence[dict[str, Any]]) -> Image.Image:
    """Return a row for each ``search`` record. A neighbour's ``correct`` colours its frame."""
    step = _SIDE + 2 * _BORDER
    columns = 1 + min(_MOST_SHOWN, max(len(record["neighbours"]) for record in records))
    sheet = Image.new("RGB", (step * columns, step * len(records)), "white")
    for row, record in enumerate(records):
        sheet.paste(_tile(record["path"], "query", "black"), (0, row * step))
        for column, hit in enumerate(record["neighbours"][:_MOST_SHOWN], 1):
            colour = {None: "white", True: "limegreen", False: "red"}[hit.get("correct")]
            tile = _tile(hit["path"], f"{hit['score']:.2f}", colour)
            sheet.paste(tile, (column * step, row * step))
    return sheet


def draw_neighbours(record: dict[str, Any], path: Path) -> None:
    with staged(path) as scratch:
        contact_sheet([record]).save(scratch)
