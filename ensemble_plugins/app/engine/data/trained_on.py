"""What a checkpoint trained on, so that it is never scored on those images."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.hooks import Hook

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.data.contents import Contents, listings
from ensemble_plugins.app.engine.data.selection import (
    Settings,
    in_scope,
    read_alike,
    set_default,
    takes,
    with_images_of,
)
from ensemble_plugins.io.formats import job_of
from ensemble_plugins.io.signatures import CLASS, SIGNATURE_BYTES

KEY = "trained_on"
"""In a checkpoint's ``meta``, a tensor with the signature of each image. None means unknown."""
_CLASSES = "trained_on_classes"
"""The end of each signature, which stands for its class. Earlier checkpoints lack it."""
EARLIER = "has_earlier_member"
"""In a checkpoint's ``meta``, marks a merge that has such a tensor for only some members."""
EARLIER_READING = {"stable_splits": False, "class_folders": "top"}
"""The defaults of releases 0.1 and 0.2."""


def union_of(signatures: Iterable[np.ndarray | None]) -> np.ndarray:
    known = [rows[:, :SIGNATURE_BYTES] for rows in signatures if rows is not None]
    rows = np.concatenate([np.empty((0, SIGNATURE_BYTES), np.uint8), *known])
    return np.unique(rows.view(f"V{SIGNATURE_BYTES}")).view(np.uint8).reshape(-1, SIGNATURE_BYTES)


def as_meta(signatures: np.ndarray) -> dict[str, Any]:
    looks, classes = signatures[:, : CLASS.start].copy(), signatures[:, CLASS].copy()
    return {KEY: torch.from_numpy(looks), _CLASSES: torch.from_numpy(classes), EARLIER: False}


class TrainedOnHook(Hook):
    def __init__(self, signatures: np.ndarray) -> None:
        self.meta = as_meta(signatures)

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["meta"].update(self.meta)


def _stored_dataset(checkpoint: Checkpoint) -> Settings:
    return (checkpoint.config.get("train_dataloader") or {}).get("dataset") or {}


def _has_record(checkpoint: Checkpoint) -> bool:
    return KEY in checkpoint.meta and not checkpoint.meta.get(EARLIER)


def is_earlier(checkpoint: Checkpoint) -> bool:
    """Whether release 0.1 or 0.2 cut its splits. mmdet's own trainer stores no record either."""
    is_stable = checkpoint.meta.get("dataset_meta", {}).get("stable_splits")
    return not _has_record(checkpoint) and bool(_stored_dataset(checkpoint)) and not is_stable


def as_read_earlier(dataset: Mapping[str, Any]) -> Settings:
    """Return the data set as releases 0.1 and 0.2 read it. Call it ``in_scope``."""
    earlier = {key: value for key, value in EARLIER_READING.items() if takes(dataset, key)}
    unread = {"columns": {"split": "", "group": ""}} if takes(dataset, "columns") else {}
    return earlier | {key: dataset[key] for key in dataset if key != "leave_out"} | unread


def read_as_trained(config: Config, trained: Checkpoint) -> None:
    """Have the config read and cut its data as the training did, unless it says otherwise."""
    stored, tested = _stored_dataset(trained), config.test_dataloader.dataset
    read_alike(config)
    keys = ["class_folders", "multi_label", "test_share", "stable_splits"]
    keys += ["columns", "images"] * (stored.get("data_root") == tested.get("data_root"))
    set_default(config, **{k: stored[k] for k in keys if stored.get(k) or stored.get(k) is False})
    if is_earlier(trained):
        set_default(config, **EARLIER_READING)


def _if_readable(dataset: Settings) -> Contents | None:
    try:
        return Contents({"dataset": dataset})
    except (OSError, TypeError, ValueError):
        return None


def _rebuilt(checkpoint: Checkpoint, config: Config) -> np.ndarray | None:
    """Work out the images of a checkpoint with no record, given that its data is unchanged.

    Only the data set's plain settings come from the checkpoint, so nothing that it names is run.
    """
    stored, tested = _stored_dataset(checkpoint), config.test_dataloader.dataset
    if not stored or job_of(checkpoint.content, checkpoint.config) != config.job:
        return None
    if "split" in stored and "split" in tested:
        settings = with_images_of(tested, stored)
        settings = as_read_earlier(settings) if is_earlier(checkpoint) else settings
        if images := _if_readable(settings):
            return images.signatures
        # The data may have been moved to where the config reads.
        moved = _if_readable(settings | {"data_root": tested.get("data_root")})
        classes = moved and list(moved.datasets[0].metainfo["classes"])
        is_same = classes == checkpoint.classes and stored["split"] != "all"
        return moved.signatures if moved and is_same else None
    ours = (config.get("train_dataloader") or {}).get("dataset") or {}
    files = [[node.get("ann_file") for node in listings(dataset)] for dataset in (stored, ours)]
    images = _if_readable(ours) if files[0] == files[1] else None
    return images.signatures if images else None


def recorded(checkpoint: Checkpoint) -> np.ndarray | None:
    if (looks := checkpoint.meta.get(KEY)) is None:
        return None
    rows = np.zeros((looks.numel() // CLASS.start, SIGNATURE_BYTES), np.uint8)
    rows[:, : CLASS.start] = looks.numpy().reshape(-1, CLASS.start)
    if (classes := checkpoint.meta.get(_CLASSES)) is not None:
        rows[:, CLASS] = classes.numpy()
    return rows


def record_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the entries of ``meta`` that must go wherever the checkpoint's weights go."""
    rows = recorded(checkpoint)
    return {} if rows is None else {k: v for k, v in as_meta(rows).items() if k != EARLIER}


def imported(checkpoint: Checkpoint) -> Checkpoint:
    """Mark a checkpoint whose config is not the one that trained it."""
    return checkpoint.with_meta(**{KEY: checkpoint.meta.get(KEY)})


def merged_meta(members: Sequence[Checkpoint]) -> dict[str, Any]:
    """Return the record of a model that was merged from these without any data."""
    records, has_earlier = [*map(recorded, members)], any(map(is_earlier, members))
    if all(rows is None for rows in records):
        return {}
    return as_meta(union_of(records)) | {EARLIER: has_earlier}


def trained_on(checkpoint: Checkpoint, config: Config) -> np.ndarray | None:
    """Return the signatures of the images that trained the checkpoint, or None if unknown."""
    if _has_record(checkpoint):
        return recorded(checkpoint)
    with in_scope(config):
        rebuilt = _rebuilt(checkpoint, config)
    return recorded(checkpoint) if rebuilt is None else union_of([rebuilt, recorded(checkpoint)])
