"""The keywords that decide which images a data set holds, as against how they are prepared."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from mmengine import Config, DefaultScope
from mmengine.registry import DATASETS

from ensemble_plugins.app.engine.config.editing import loader_nodes
from ensemble_plugins.io.labels.tables import parse_columns

Settings = dict[str, Any]
READING = (
    *("class_folders", "columns", "images", "multi_label", "layout", "format"),
    *("test_share", "stable_splits"),
)
"""How a folder is read and cut. Two data sets that differ in one may share images."""
SELECTION = ("data_root", "split", "classes", "leave_out", *READING)


def in_scope(config: Config) -> AbstractContextManager[None]:
    """Return a context in which the config's data sets can be built."""
    return DefaultScope.overwrite_default_scope(config.get("default_scope", "mmengine"))


def class_of(dataset: Mapping[str, Any]) -> Any:
    """Return a data set's class, or None if it is not registered. Call it ``in_scope``."""
    with DATASETS.switch_scope_and_registry(dataset.get("_scope_")) as registry:
        return registry.get(kind) if isinstance(kind := dataset.get("type"), str) else kind


def takes(dataset: Mapping[str, Any], keyword: str) -> bool:
    kind = class_of(dataset)
    return kind is not None and keyword in inspect.signature(kind).parameters


def datasets_taking(config: Config, keyword: str) -> Iterator[Settings]:
    with in_scope(config):
        return iter(
            [node for node in loader_nodes(config) if "split" in node and takes(node, keyword)]
        )


def set_default(config: Config, **keywords: Any) -> None:
    """Give each keyword to the data sets that take it, unless one of them has it already."""
    for keyword, value in keywords.items():
        datasets = list(datasets_taking(config, keyword))
        if not any(keyword in dataset for dataset in datasets):
            for dataset in datasets:
                dataset[keyword] = value


def set_reading(
    config: Config,
    classes: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    images: str | Path | None = None,
    multi_label: bool | None = None,
) -> None:
    """Apply ``--classes``, ``--columns``, ``--images`` and ``--multi-label``."""
    if multi_label is not None:
        if not (datasets := list(datasets_taking(config, "multi_label"))):
            raise ValueError("--multi-label and --no-multi-label are for a classifier's images")
        for dataset in datasets:
            dataset["multi_label"] = multi_label
    for flag, keyword, value in (
        ("--classes", "class_folders", classes),
        ("--columns", "columns", columns and parse_columns(columns)),
        ("--images", "images", images and str(Path(images).resolve())),
    ):
        datasets = list(datasets_taking(config, keyword)) if value else []
        if value and not datasets:
            raise ValueError(f"{flag} is for labelled images: a detector's are annotated")
        for dataset in datasets:
            dataset[keyword] = value


def forget_table(config: Config, unless: Path) -> None:
    """Drop the ``columns`` and ``images`` of a stored config, unless they are for this data."""
    for node in loader_nodes(config):
        if "split" in node and node.get("data_root") != str(unless.resolve()):
            node.pop("columns", None)
            node.pop("images", None)


def read_alike(config: Config) -> None:
    """Have the data sets of one folder cut it the same way, or their splits would overlap."""
    for keyword in READING:
        datasets, stated = list(datasets_taking(config, keyword)), dict[Any, Any]()
        for dataset in (dataset for dataset in datasets if keyword in dataset):
            if stated.setdefault(dataset.get("data_root"), dataset[keyword]) != dataset[keyword]:
                raise ValueError(
                    f"the training and test data sets differ in {keyword}: set it once"
                )
        for dataset in (dataset for dataset in datasets if dataset.get("data_root") in stated):
            dataset[keyword] = stated[dataset.get("data_root")]


def with_images_of(dataset: Mapping[str, Any], source: Mapping[str, Any]) -> Settings:
    """Return a data set that holds the images of ``source``, and prepares them as before."""
    kept = {key: value for key, value in dataset.items() if key not in SELECTION}
    return kept | {key: source[key] for key in SELECTION if key in source}
