"""A classifier's plots and tables in a report."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ensemble_plugins.app.engine.job import Findings
from ensemble_plugins.io.plots import new_plot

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


def _winners(details: dict[str, Any]) -> dict[str, Figure]:
    wins = np.array(details["wins"])[:, :_CLASSES_SHOWN]
    names = [name[:16] for name in details["classes"][:_CLASSES_SHOWN]]
    winners, axes = new_plot("class", "member")
    shares = axes.imshow(wins / wins.sum(0).clip(min=1), vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(names)), names, rotation=90)
    axes.set_yticks(range(len(wins)))
    winners.colorbar(shares, label="share of the class's images")
    return {"Which member is surest of the right class": winners}


def _members(details: dict[str, Any]) -> dict[str, Figure]:
    figures = _winners(details) if "wins" in details else {}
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


def _by_label(details: dict[str, Any]) -> list[list[str]]:
    columns = ["AP", "precision", "recall", "F1", "threshold"]
    rows = [
        [name, f"{own['images']:,}", *(f"{own[key]:.3f}" for key in columns)]
        for name, own in sorted(details["labels"].items(), key=lambda item: item[1]["AP"])
    ]
    return [["label", "images", *columns], *rows]


def _by_class(details: dict[str, Any]) -> list[list[str]]:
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
    return [["class", "images", "precision", "recall", "F1"], *rows]


def findings(details: dict[str, Any]) -> Findings:
    if "mistakes" not in details:
        return Findings()
    caption = "{label}, taken for {predicted} ({score:.0%})"
    mistakes = [(each["path"], caption.format(**each)) for each in details["mistakes"]]
    return Findings((_by_label if "labels" in details else _by_class)(details), mistakes)
