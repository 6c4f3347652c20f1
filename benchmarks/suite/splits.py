"""The suite's fixed splits of public data sets, written as small copies beside the runs.

The training sets are small, so that the suite fits on a CPU. What that leaves over goes to
validation, since a hundred images cannot tell two recipes apart.
"""

from collections.abc import Callable
from pathlib import Path

from PIL import ImageOps

from ensemble_plugins.io.atomic import staged
from ensemble_plugins.io.images import read_image
from ensemble_plugins.io.labelled import Sample, class_names, hold_out, read_labelled

Parts = dict[str, list[Sample]]
_SIDE = 128


def _three_parts(samples: list[Sample], test_share: float, val_share: float) -> Parts:
    training, test = hold_out(samples, test_share)
    train, val = hold_out(training, val_share)
    return {"train": train, "val": val, "test": test}


def _birds(root: Path) -> Parts:
    samples = read_labelled(root)
    kept = set(class_names(samples)[:100])
    return _three_parts([sample for sample in samples if sample.label in kept], 1 / 3, 0.4)


def _groceries(root: Path) -> Parts:
    parts = {
        name: [Sample(path, path.parent.name) for path in sorted((root / name).rglob("*.jpg"))]
        for name in ("train", "val", "test")
    }
    return parts | {"train": hold_out(parts["train"], 0.6)[0]}


def _aerial(root: Path) -> Parts:
    return _three_parts(read_labelled(root), 0.6, 0.5)


SPLITS: dict[str, Callable[[Path], Parts]] = {
    "birds": _birds,
    "groceries": _groceries,
    "aerial": _aerial,
}


def write_splits(name: str, root: Path, folder: Path) -> None:
    """Write the data set at ``root`` as ``train/``, ``val/`` and ``test/``, once."""
    if folder.exists():
        return
    with staged(folder) as scratch:
        for part, samples in SPLITS[name](root).items():
            for path, label, *_ in samples:
                (scratch / part / label).mkdir(parents=True, exist_ok=True)
                image = ImageOps.cover(read_image(path), (_SIDE, _SIDE))
                image.save(scratch / part / label / f"{path.stem}.ppm")
