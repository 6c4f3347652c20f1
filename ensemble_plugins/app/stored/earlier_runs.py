"""The runs of releases 0.1 and 0.2, which cut their splits by order and recorded less."""

import copy
from pathlib import Path
from typing import Any

from mmengine import Config

from ensemble_plugins.app.engine.config.editing import nested_dicts
from ensemble_plugins.app.engine.data.contents import Contents
from ensemble_plugins.app.engine.data.selection import in_scope, set_default
from ensemble_plugins.app.engine.data.trained_on import EARLIER_READING, as_read_earlier
from ensemble_plugins.app.engine.workdir import fingerprint
from ensemble_plugins.app.engine.workdir.files import SETTINGS, read_json


def is_earlier(stored: dict[str, Any]) -> bool:
    return "train_dataloader" in stored and "format_version" not in stored


def follow_earlier_runs(config: Config, work_dir: Path) -> None:
    """Cut the data by order if the folder's runs did, so that they resume and stay comparable."""
    for path in (*work_dir.glob(SETTINGS), *work_dir.glob(f"*/*/{SETTINGS}")):
        stored = read_json(path) if b'"train_dataloader"' in path.read_bytes() else {}
        dataset = stored.get("train_dataloader", {}).get("dataset", {})
        if stored and "amp" not in stored and config.get("amp") == "auto":
            config.pop("amp")  # mmdet's configs were fine-tuned without it
        if is_earlier(stored):
            set_default(config, **EARLIER_READING)
        elif dataset.get("stable_splits") is False:
            set_default(config, **{key: dataset[key] for key in dataset.keys() & EARLIER_READING})


def _agrees(stored: Any, value: Any) -> bool:
    """Whether ``value`` has all that was stored, and perhaps more keys."""
    if isinstance(stored, dict) and isinstance(value, dict):
        return all(_agrees(item, value.get(key)) for key, item in stored.items())
    return stored == value


def _without_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    for node in nested_dicts(settings := copy.deepcopy(settings)):
        for key in [key for key, value in EARLIER_READING.items() if node.get(key) == value]:
            del node[key]
    return settings


def differences(
    stored: dict[str, Any], settings: dict[str, Any], config: Config, *, finished: bool
) -> list[str]:
    """Compare as ``fingerprint.differences`` does, in the terms of the release that stored it."""
    loader = config.train_dataloader
    with in_scope(config):
        now, then = (
            Contents({"dataset": d}) for d in (loader.dataset, as_read_earlier(loader.dataset))
        )
    if now.paths != then.paths:
        return [
            "its training images, since the earlier release that began it trained on copies of "
            "held-out images, or ignored a table's splits or groups"
        ]
    stored, settings = map(_without_defaults, (stored, settings | fingerprint.file_digests(config)))
    if "images_digest" not in stored:  # release 0.1
        return sorted(key for key in stored if not _agrees(stored[key], settings.get(key)))
    added = {key: settings[key] for key in ("format_version", "annotations_digest")}
    return fingerprint.differences(added | stored, settings, finished=finished)
