"""Dividing labelled images into those that train, validate and test."""

from pathlib import Path

from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.io.labelled import Sample
from ensemble_plugins.io.splits import read_parts
from ensemble_plugins.retrieval.data.public_sets import LAYOUTS, read_layout, split_classes

_TRAINING_SHARE = 0.8


def read_splits(
    layout: str, root: Path, class_folders: str, skipped: list[str]
) -> dict[str, list[Sample]]:
    """Read the parts that ``root`` has, and cut the missing ones from the training classes."""
    check_choice("layout", layout, LAYOUTS)
    if layout == "folders":
        parts = read_parts(root, class_folders, skipped)
    else:
        parts = dict(zip(("train", "test"), read_layout(layout, root), strict=True))
    everything = [sample for samples in parts.values() for sample in samples]
    training = parts["train"]
    test = parts["test"] if "test" in parts else parts.pop("val", None)
    if test is None:
        training, test = split_classes(training, 0.5)
    count = len({sample.label for sample in training})
    share = min(_TRAINING_SHARE, 1 - 2 / max(4, count))  # a search needs two classes
    train, val = (training, parts["val"]) if "val" in parts else split_classes(training, share)
    return {"trainval": training, "train": train, "val": val, "test": test, "all": everything}
