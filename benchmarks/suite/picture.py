"""The README's picture of the gain, from the committed scores."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.suite.manifest import Study
from benchmarks.suite.tables import mean_scores

PICTURE = Path(__file__).parents[2] / "docs/gain.png"
_PANELS = {
    "mobilenet": "Accuracy: MobileNetV3-small, 128 px",
    "embedding_mobilenet": "Recall@1: MobileNetV3-small, small images",
}
_ARMS = ("baseline", "single model", "#b8c0c8"), ("ensemble", "with this package", "#1f6fb2")


def draw_gains(studies: dict[str, Study], path: Path) -> None:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        for place, (arm, label, colour) in enumerate(_ARMS):
            scores = mean_scores(studies[name], arm)
            places = [number + 0.4 * place - 0.2 for number in range(len(scores))]
            bars = axes.bar(places, [*scores.values()], 0.38, color=colour, label=label)
            axes.bar_label(bars, fmt="%.1f")
        axes.set_xticks(range(len(scores)), [*scores])
        axes.set(title=title, ylim=(0, 108), yticks=[])
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.savefig(path, dpi=110, metadata={"Software": None})
