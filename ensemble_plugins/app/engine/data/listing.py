"""A user's labelled images, listed and cut once for all the data sets of a command."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from mmengine import Config

from ensemble_plugins.io.labels import cutting
from ensemble_plugins.io.labels.samples import Parts, Sample
from ensemble_plugins.io.labels.splits import read_parts
from ensemble_plugins.io.once import once


class Listing:
    """The parts that the data has, the lines on what was skipped, and the rows with no label."""

    def __init__(self, root: str | Path, classes: str | None, table: Mapping[str, Any]) -> None:
        self.skipped: list[str] = []
        self.unlabelled: list[Sample] = []
        self.parts = read_parts(
            Path(root), classes, self.skipped, unlabelled=self.unlabelled, **table
        )

    def split(self, name: str, rule: Hashable, cuts: tuple[cutting.Cut, ...]) -> list[Sample]:
        """Return a split. ``rule`` names the ``cuts`` of the test and the validation part."""

        def kept(number: int) -> cutting.Cut:
            return lambda samples: once((self, rule, number), lambda: cuts[number](samples))

        return cutting.choose_split(self.parts, name, kept(0), kept(1))


def listing_of(root: str | Path, classes: str | None, **table: Any) -> Listing:
    key = Listing, str(root), classes, repr(sorted(table.items()))
    return once(key, lambda: Listing(root, classes, table))


def _listing(dataset: Mapping[str, Any]) -> Listing:
    keys = "columns", "images", *["multi_label"] * (dataset.get("type") != "RetrievalImages")
    table = {key: dataset.get(key) for key in keys}
    return listing_of(dataset["data_root"], dataset.get("class_folders"), **table)


def parts_of(dataset: Mapping[str, Any]) -> Parts:
    """Return the parts that the user's own data has, as a data set with these settings reads it."""
    return _listing(dataset).parts


def has_unlabelled_rows(config: Config) -> bool:
    dataset = config.train_dataloader.dataset
    is_listed = "split" in dataset and dataset.get("layout", "folders") == "folders"
    return is_listed and bool(_listing(dataset).unlabelled)


def follow_labels(config: Config) -> None:
    """Where an image may have several labels, score by mAP and fit each label's threshold."""
    dataset = config.train_dataloader.dataset
    if dataset.get("type") == "ClassFolders" and parts_of(dataset)["train"][0].labels is not None:
        config.model.multi_label = True
        config.metric = config.get("metric") or "map"
        config.calibrate = config.get("calibrate", True)
    elif config.model.get("multi_label") and dataset.get("type") == "ClassFolders":
        raise ValueError("model.multi_label follows from the data: pass --multi-label in its place")
