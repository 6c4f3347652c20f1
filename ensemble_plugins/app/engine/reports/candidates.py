"""The backbones that were timed and scored, as a table and as a plot."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process

from ensemble_plugins.io.plots import new_plot, save_plot
from ensemble_plugins.io.progress import as_table


def candidate_lines(found: Mapping[str, Any]) -> str:
    rows, choice = [["backbone", "size", "ms", f"frozen {found['metric']}"]], found["choice"]
    for row in found["candidates"]:
        score = f"{row['score']:.3f}" if "score" in row else "too slow"
        score += f" ({row['int8_score']:.3f} in int8)" if "int8_score" in row else ""
        taken = f"{row['milliseconds']:g}" + " in int8" * bool(row["int8"])
        rows.append([row["name"], str(row["size"]), taken, score])
    lines = [
        as_table(rows),
        f"ms is the time for one image: {found['timed_as']}. The scores are on {found['images']:,} "
        "training images, and fine-tuning raises them.",
        *(f"Passed over: {name}" for name in found["skipped"]),
        f"Best within {found['budget']:g} ms: {choice['name']} at {choice['size']} px"
        + ". It is that fast only after `export --int8`" * bool(choice["int8"]),
    ]
    return "\n".join(lines)


def draw_candidates(found: Mapping[str, Any], folder: Path) -> None:
    figure, axes = new_plot("milliseconds for one image", f"frozen {found['metric']}")
    scored = [row for row in found["candidates"] if "score" in row]
    for name in dict.fromkeys(row["name"] for row in scored):
        points = sorted((r["milliseconds"], r["score"]) for r in scored if r["name"] == name)
        axes.plot(*zip(*points, strict=True), marker="o", label=name.partition(".")[0])
    axes.axvline(found["budget"], color="grey", linewidth=0.5)
    axes.set_xscale("log")
    axes.legend(fontsize="small")
    if is_main_process() and not save_plot(figure, path := folder / "candidates.png"):
        warnings.warn(f"{path} may be yours, so it is not drawn again", stacklevel=1)
