"""What the scorers' files share: rows of regions, and limits that keep a score under 2 GB."""

from collections.abc import Iterable
from pathlib import Path

from ensemble_plugins.io.rows import Row

MAX_SCORED_BYTES = 256 << 20
MAX_SCORED_ROWS = 1_000_000
MAX_BOX_DETECTIONS = 5_000_000
"""``score boxes`` keeps detections as arrays, so it takes more of them."""


def check_scored(files: Iterable[Path], most_rows: int = MAX_SCORED_ROWS) -> None:
    """Refuse files that together pass the limits, before any row is parsed."""
    size = rows = 0
    for file in filter(Path.is_file, files):
        if (size := size + file.stat().st_size) <= MAX_SCORED_BYTES:
            content = file.read_bytes()
            rows += max(content.count(b"\n"), content.count(b"\r"))
        if size > MAX_SCORED_BYTES or rows > most_rows:
            raise ValueError(
                f"{file} passes the limit of {most_rows:,} rows and {MAX_SCORED_BYTES:,} bytes "
                "to score: keep fewer rows, such as those above some score"
            )


def read_region(row: Row, counts: tuple[int, ...], expected: str) -> list[float]:
    """Read a box's x, y, width and height, or an ellipse's five values, and then a score."""
    values = row.numbers(counts, expected)
    is_box = len(values) == 5
    if min(values[2:4] if is_box else values[:2]) < 0:
        raise row.error(f"{'a width and a height' if is_box else 'radii'} that are not negative")
    return values
