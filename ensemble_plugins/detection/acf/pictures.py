"""The face detector's figures."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from ensemble_plugins.detection.acf.channels import FACE
from ensemble_plugins.io.plots import new_plot


def _sheet(count: int, columns: int, inches: float, title: str) -> tuple[Figure, list[Axes]]:
    columns = max(1, min(columns, count))
    rows = max(1, math.ceil(count / columns))
    figure = Figure(figsize=(max(4, inches * columns), inches * rows + 0.4), layout="constrained")
    figure.suptitle(title)
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in panels:
        panel.set_axis_off()
    return figure, panels[:count]


def box_plots(maps: Tensor) -> Figure:
    """Plot each block's scores over faces, ``(faces, side, side)``. No median should be below 0."""
    side = maps.shape[1]
    figure, axes = new_plot("block, row by row", "score on faces")
    axes.boxplot(maps.flatten(1).numpy(), showfliers=False)
    axes.axhline(0, color="grey", linewidth=0.5)
    starts = range(1, side * side + 1, side)
    axes.set_xticks(starts, map(str, starts))
    return figure


def templates(inputs: Tensor) -> Figure:
    """Draw the channel maximum of each template's preferred input, ``(poses, 10, 20, 20)``."""
    figure, panels = _sheet(len(inputs), 5, 2.2, "The input that each template prefers")
    for panel, channels in zip(panels, inputs, strict=True):
        panel.imshow(channels.amax(0).numpy(), cmap="gray")
    return figure


def heat_maps(examples: Sequence[tuple[Tensor, Tensor, Tensor]], side: int) -> Figure:
    """Draw each example's BGR image, and over each of its faces the blocks' scores.

    ``side`` is the template's, in cells.
    """
    figure, panels = _sheet(len(examples), 4, 2.8, "Blocks: red for a face, blue against")
    for panel, (image, faces, maps) in zip(panels, examples, strict=True):
        panel.imshow(image.flip(0).permute(1, 2, 0).numpy())
        panel.set_autoscale_on(False)
        for (x, y, _, half_height, _), blocks in zip(faces.tolist(), maps, strict=True):
            half, limit = half_height * side / FACE, 4 / blocks.numel()
            extent = x - half, x + half, y + half, y - half
            panel.imshow(blocks.numpy(), "bwr", alpha=0.5, vmin=-limit, vmax=limit, extent=extent)
    return figure
