"""The axes of a report's plots, and the mark by which a picture is known as ours."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ensemble_plugins.io.atomic import staged

PICTURES = "pictures"
"""In a run's folder, the PNG files that a hook drew, which its report shows."""
_SOFTWARE = "ensemble-plugins"


def new_plot(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def save_plot(figure: Figure, path: Path) -> bool:
    """Write a PNG file, unless one that we did not draw is there."""
    if path.exists() and f"Software\0{_SOFTWARE}".encode() not in path.read_bytes():
        return False
    with staged(path) as scratch:
        figure.savefig(scratch, dpi=110, metadata={"Software": _SOFTWARE})
    return True
