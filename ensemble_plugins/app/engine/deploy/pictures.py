"""Predictions drawn on their images."""

from pathlib import Path
from typing import Any

from PIL import ImageDraw, ImageFont

from ensemble_plugins.io.atomic import staged
from ensemble_plugins.io.images import read_for_display


def draw_prediction(record: dict[str, Any], path: Path) -> None:
    """Draw a ``predict`` record, which holds one label, several, or a list of detections."""
    image = read_for_display(Path(record["path"]))
    zoom = max(1, 256 // max(image.size))
    image = image.resize((image.width * zoom, image.height * zoom))
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(max(12, max(image.size) // 50))
    for item in record.get("detections", [record]):
        box = [zoom * value for value in item.get("box", (2, 2))]
        if "box" in item:
            canvas.rectangle(box, outline="lime", width=2)
        if "labels" in item:
            text = "\n".join(f"{name} {item['scores'][name]:.2f}" for name in item["labels"])
        else:
            text = f"{item['label'] or '?'} {item['score']:.2f}"
        canvas.text((box[0], box[1]), text, "white", font, stroke_width=2, stroke_fill="black")
    with staged(path) as scratch:
        image.save(scratch)
