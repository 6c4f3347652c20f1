"""A classifier's plots and tables in a report."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ensemble_plugins.engine.deploy.pictures import new_plot
from ensemble_plugins.engine.job import Findings

_CLASSES_SHOWN = 30


def _totals(details: dict[str, Any]) -> list[np.ndarray]:
    """Return each class's number of images, of predictions, and of right ones."""
    true, said, count = np.array(details["confusions"]).T
    pairs = (true, count), (said, count), (true, count * (true == said))
    return [np.bincount(*pair, minlength=len(details["classes"])) for pair in pairs]


def _confusion_matrix(details: dict[str, Any]) -> dict[str, Figure]:
    images, said, right = _totals(details)
    shown = sorted(np.argsort(2 * right - images - said, kind="stable")[:_CLASSES_SHOWN].tolist())
    places, counts = {n: place for place, n in enumerate(shown)}, np.zeros((len(shown),) * 2, int)
    for true, predicted, count in details["confusions"]:
        if true in places and predicted in places:
            counts[places[true], places[predicted]] = count
    figure, axes = new_plot("predicted class", "true class")
    figure.set_size_inches(5.5, 5.5)
    shares = counts / images[shown, None].clip(min=1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    names, size = [details["classes"][n][-16:] for n in shown], min(10, 170 / len(shown))
    axes.set_xticks(range(len(shown)), names, rotation=90, size=size)
    axes.set_yticks(range(len(shown)), names, size=size)
    for row, column in np.argwhere(counts):
        style: dict[str, Any] = {"color": "white" if shares[row, column] > 0.5 else "black"}
        style |= {"ha": "center", "va": "center", "size": size, "in_layout": False}
        axes.text(column, row, str(counts[row, column]), **style)
    part = f" of the {len(shown)} most confused classes" * (len(shown) < len(images))
    return {f"Confusion matrix{part}": figure}


def _members(details: dict[str, Any]) -> dict[str, Figure]:
    wins = np.array(details["wins"])[:, :_CLASSES_SHOWN]
    names = [name[:16] for name in details["classes"][:_CLASSES_SHOWN]]
    winners, axes = new_plot("class", "member")
    shares = axes.imshow(wins / wins.sum(0).clip(min=1), vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(names)), names, rotation=90)
    axes.set_yticks(range(len(wins)))
    winners.colorbar(shares, label="share of the class's images")
    figures = {"Which member is surest of the right class": winners}
    if pairs := details.get("agreement"):  # a stored run of release 0.1 has none
        figure, axes = new_plot("member", "member")
        figure.colorbar(axes.imshow(pairs, vmax=1), label="share of images given the same class")
        axes.locator_params(integer=True)
        figures["Member agreement"] = figure
    return figures


def pictures(details: dict[str, Any]) -> dict[str, Figure]:
    ours = next(iter(details.values()))
    figures = _confusion_matrix(ours) if "confusions" in ours else {}
    figures["Calibration"], axes = new_plot("confidence", "accuracy")
    axes.plot([0, 1], [0, 1], color="grey", linewidth=0.5)
    for name, arm in details.items():
        axes.plot(*arm["calibration"][1:], marker=".", label=name)
    axes.legend()
    return figures | (_members(ours) if len(details) > 1 else {})


def findings(details: dict[str, Any]) -> Findings:
    if "confusions" not in details:
        return Findings()

    def ratio(part: float, whole: float) -> str:
        return f"{part / whole:.3f}" if whole else ""

    rows = [
        [
            name,
            f"{images:,.0f}",
            ratio(right, said),
            ratio(right, images),
            ratio(2 * right, images + said),
        ]
        for name, images, said, right in zip(details["classes"], *_totals(details), strict=True)
    ]
    rows.sort(key=lambda row: row[-1] or "9")
    caption = "{label}, taken for {predicted} ({score:.0%})"
    mistakes = [(each["path"], caption.format(**each)) for each in details["mistakes"]]
    return Findings([["class", "images", "precision", "recall", "F1"], *rows], mistakes)
