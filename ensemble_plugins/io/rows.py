"""Line-based annotation files, read so that every fault names its file and line."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bs4 import UnicodeDammit

MAX_TEXT_BYTES = 1 << 30
MAX_ROWS = 20_000_000


def read_text(path: Path) -> str:
    """Read text with any line ends, in UTF-8, in UTF-16 with its mark, or else in cp1252."""
    if not path.is_file():
        raise FileNotFoundError(f"no file at {path}: check the path and the folder's layout")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_TEXT_BYTES:,} bytes: split it")
    if not (content := path.read_bytes()):  # which UnicodeDammit reports as damaged
        return ""
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup
    text = (decoded or "").replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MAX_ROWS:
        raise ValueError(f"{path} has more than the limit of {MAX_ROWS:,} rows: split it")
    return text


@dataclass(frozen=True, slots=True)
class Row:
    """One line that is not blank."""

    path: Path
    line: int
    text: str

    def error(self, expected: str) -> ValueError:
        found = self.text[:80]
        return ValueError(f"{self.path}, line {self.line}: expected {expected}, found {found!r}")

    def fields(self, count: int, expected: str) -> list[str]:
        fields = self.text.split()
        if len(fields) != count:
            raise self.error(expected)
        return fields

    def numbers(self, counts: tuple[int, ...], expected: str) -> list[float]:
        try:
            values = [float(field) for field in self.text.split()]
        except ValueError:
            raise self.error(expected) from None
        if len(values) not in counts or not all(map(math.isfinite, values)):
            raise self.error(expected)
        return values

    def whole(self, field: str, expected: str) -> int:
        if not field.isdecimal():
            raise self.error(expected)
        return int(field)


def read_rows(path: Path) -> list[Row]:
    lines = enumerate(read_text(path).split("\n"), 1)
    return [Row(path, number, line.strip()) for number, line in lines if line.strip()]


def read_records(path: Path) -> Iterator[tuple[Row, list[Row]]]:
    """Yield each image's name and rows from a file of name, count, then that many rows."""
    rows = read_rows(path)
    start = 0
    while start < len(rows):
        name = rows[start]
        if start + 1 == len(rows):
            raise name.error("a count on the next line")
        header = rows[start + 1]
        count = header.whole(header.text, f"the number of rows for {name.text[:80]}")
        body = rows[start + 2 : start + 2 + count]
        if len(body) < count:
            raise header.error(f"a count of at most the {len(body)} rows that follow")
        yield name, body
        start += 2 + count
        # WIDER FACE follows a count of 0 with one row of zeros.
        if not count and start < len(rows) and rows[start].text.split() == ["0"] * 10:
            start += 1
