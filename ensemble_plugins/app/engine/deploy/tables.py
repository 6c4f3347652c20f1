"""Predictions as a CSV table."""

import csv
import json
import re
import tempfile
from collections.abc import Iterable
from typing import Any, TextIO

# A spreadsheet evaluates a cell that starts so, unless all of it is a number.
_FORMULA = re.compile(r"(?![+-]?\d+(\.\d+)?\Z)(\s*[=+\-@]|[\t\r])")
_CORNERS = ("x1", "y1", "x2", "y2")


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _rows(record: dict[str, Any], top_k: int | None) -> list[dict[str, Any]]:
    if "error" in record:
        return [{"error": record["error"]}]
    if "scores" in record:
        is_plain = not any(re.search(r"[;|]", name) for name in record["scores"])
        labels = (
            ";".join(record["labels"])
            if is_plain
            else json.dumps(record["labels"], ensure_ascii=False)
        )
        return [{"labels": labels, **{f"score_{k}": v for k, v in record["scores"].items()}}]
    if "vector" in record:
        return [{f"v{number}": value for number, value in enumerate(record["vector"])}]
    if "detections" in record:
        boxes = [(box["label"], box["score"], *box["box"]) for box in record["detections"]]
        columns = ("label", "score", *_CORNERS)
        return [dict(zip(columns, box, strict=True)) for box in boxes] or [dict.fromkeys(columns)]
    row, top = {"label": record["label"], "score": record["score"]}, record.get("top", [])
    for rank in range(2, (top_k or 1) + 1):
        item = top[rank - 1] if rank <= len(top) else {}
        row |= {f"{key}_{rank}": item.get(key) for key in ("label", "score")}
    return [row]


def write_csv(records: Iterable[dict[str, Any]], file: TextIO, top_k: int | None) -> None:
    """Write a row for each image or each box. An image without a box keeps a row of its own.

    The rows wait in a file, since the header has ``error`` only if some image could not be read.
    """
    columns: dict[str, None] = {}
    with tempfile.TemporaryFile("w+", encoding="utf-8") as waiting:
        try:
            for record in records:
                for row in _rows(record, top_k):
                    columns |= dict.fromkeys(row := {"path": record["path"], **row})
                    print(json.dumps(row), file=waiting)
        finally:  # what is done is kept, even after Ctrl-C
            waiting.seek(0)
            header = sorted(columns, key=lambda name: name == "error")
            writer = csv.writer(file, lineterminator="\n")
            writer.writerows([header] if header else [])
            for row in map(json.loads, waiting):
                writer.writerow(_as_text(row.get(name)) for name in header)
