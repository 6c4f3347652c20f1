"""The manual's pictures, from the committed scores."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.suite.manifest import Study
from benchmarks.suite.tables import backbone_title, deployed_runs, mean_scores

PICTURE = Path(__file__).parents[2] / "docs/gain.png"
LATENCY = PICTURE.with_name("latency.png")
_PANELS = {
    "mobilenet": "Accuracy: MobileNetV3-small, 128 px",
    "embedding_mobilenet": "Recall@1: MobileNetV3-small, small images",
}
_LABEL = {"fontsize": 7, "ha": "center"}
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


def draw_latency(study: Study, path: Path) -> None:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(study.sets)), study.sets, strict=True):
        for arm, run in deployed_runs(study, name).items():
            point = run["milliseconds"], 100 * run[study.metric]
            if study.arms[arm].timm_as:
                axes.plot(*point, "x", color="#c2410c", label="timm's train.py")
            else:
                kind = ("auto", "#1f6fb2") if run["choosing_seconds"] else ("by hand", "#8a949e")
                axes.plot(*point, "o", color=kind[1], label=f"this package, {kind[0]}")
            offset = 0, 6 if arm in ("default", "auto", "fast") else -12
            axes.annotate(backbone_title(run), point, offset, textcoords="offset points", **_LABEL)
        axes.set(title=name.capitalize(), xscale="log", xlim=(0.3, 70), xlabel="ms for one image")
        axes.set_xticks([1, 2, 4, 8, 16], ["1", "2", "4", "8", "16"])
        axes.margins(y=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("accuracy")
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles=[*lines.values()], loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None})
