"""A classifier's plots in a comparison's report."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ensemble_plugins.engine.deploy.pictures import new_plot

_CLASSES_SHOWN = 30


def pictures(details: dict[str, Any]) -> dict[str, Figure]:
    calibration, axes = new_plot("confidence", "accuracy")
    axes.plot([0, 1], [0, 1], color="grey", linewidth=0.5)
    for name, arm in details.items():
        axes.plot(*arm["calibration"][1:], marker=".", label=name)
    axes.legend()

    wins = np.array(details["ensemble"]["wins"])[:, :_CLASSES_SHOWN]
    names = [name[:16] for name in details["ensemble"]["classes"][:_CLASSES_SHOWN]]
    winners, axes = new_plot("class", "member")
    shares = axes.imshow(wins / wins.sum(0).clip(min=1), vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(names)), names, rotation=90)
    axes.set_yticks(range(len(wins)))
    winners.colorbar(shares, label="share of the class's images")
    figures = {"Calibration": calibration, "Which member is surest of the right class": winners}

    if pairs := details["ensemble"].get("agreement"):  # not in every finished run that is reused
        figure, axes = new_plot("member", "member")
        figure.colorbar(axes.imshow(pairs, vmax=1), label="share of images given the same class")
        axes.locator_params(integer=True)
        figures["Member agreement"] = figure
    return figures
