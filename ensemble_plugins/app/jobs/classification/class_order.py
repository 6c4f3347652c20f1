"""Checking which class each output means, for a checkpoint that stores no names."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import binomtest
from timm.utils import natural_key

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.data.images import LabelledImages
from ensemble_plugins.app.engine.merge import CLASS_SOURCE, THE_DATA
from ensemble_plugins.app.jobs.classification.checkpoints import load_model
from ensemble_plugins.io.labels.samples import Sample, class_names
from ensemble_plugins.io.labels.splits import read_parts

_IMAGES, _EACH, _BATCH = 2000, (4, 32), 32
_CLEAR_RECALL, _CHANCE = 0.6, 0.01


def _leaf(name: str) -> str:
    return name.rpartition("/")[2]


@torch.no_grad()
def _answers(member: Checkpoint, samples: list[Sample]) -> np.ndarray:
    """Count how often each output wins (columns), for each of the member's classes (rows)."""
    by_class, count = defaultdict(list), len(member.classes)
    for sample in samples:
        by_class[sample.label].append(sample)
    each = int(np.clip(_IMAGES // count, *_EACH))
    chosen = [sample for name in member.classes for sample in by_class[name][:each]]
    images = LabelledImages(chosen, member.classes, **member.resizing, levels=member.levels)
    model, counts = load_model(member), np.zeros((count, count), int)
    for start in range(0, len(images), _BATCH):
        rows = range(start, min(start + _BATCH, len(images)))
        inputs = model.data_preprocessor.scale(torch.stack([images.inputs(row) for row in rows]))
        winners = model.network(inputs).argmax(1).numpy()
        np.add.at(counts, ([images.labels[row] for row in rows], winners), 1)
    return counts


def _refuse_other_order(member: Checkpoint, names: list[str], counts: np.ndarray) -> None:
    rows, outputs = linear_sum_assignment(counts, maximize=True)
    is_clear = counts[rows, outputs] >= np.maximum(1, _CLEAR_RECALL * counts.sum(1))
    moved = rows[is_clear & (rows != outputs)]
    there, here = counts[moved, outputs[moved]].sum(), counts[moved, moved].sum()
    if len(moved) > 1 and binomtest(there, there + here, alternative="greater").pvalue < _CHANCE:
        raise ValueError(
            f"{member.path} has its classes in another order: it gives output {outputs[moved[0]]} "
            f"for {names[moved[0]]!r}, which would be {moved[0]}. Pass its order as --labels FILE"
        )


def _trained_classes(data_dir: str) -> list[str] | None:
    """Return the classes in the folder that timm's ``train.py`` read, if it is still there."""
    try:
        return sorted({_leaf(s.label) for s in read_parts(Path(data_dir), "leaf")["train"]})
    except (OSError, ValueError):
        return None


def with_checked_classes(
    member: Checkpoint, source: Checkpoint, samples: list[Sample]
) -> Checkpoint:
    """Return ``member``, the imported ``source``, with its classes in the order that it shows.

    ``samples`` are the training images of ``--data``, if any. The result's ``meta`` says where its
    classes come from, which the members of a merge must agree on.
    """
    data_dir = str(getattr(source.content.get("args"), "data_dir", None) or "")
    trained = _trained_classes(data_dir) if data_dir and not source.classes else None
    origin = f"the classes {', '.join(trained)}" if trained else data_dir or "unknown classes"
    if not samples or set(member.classes) != set(class_names(samples)):
        return member if source.classes else member.with_meta(**{CLASS_SOURCE: origin})
    if trained and trained != sorted(set(map(_leaf, member.classes))):
        raise ValueError(
            f"{member.path} was trained on {origin[:200]} in {data_dir}, and the data has other "
            "classes: give the data that it was trained on"
        )
    counts, row = _answers(member, samples), {name: i for i, name in enumerate(member.classes)}
    orders = [member.classes]
    if not source.classes:  # torchvision sorts the names as text, and timm puts 2 before 10
        orders += [sorted(row), sorted(row, key=lambda name: natural_key(_leaf(name)))]
    names = max(orders, key=lambda order: counts[[row[name] for name in order]].trace())
    counts = counts[[row[name] for name in names]]
    _refuse_other_order(member, names, counts)
    by_chance = (counts.sum(0) @ counts.sum(1)) / counts.sum() ** 2
    luck = binomtest(counts.trace(), counts.sum(), by_chance, alternative="greater").pvalue
    is_known = bool(trained or source.classes) or luck < _CHANCE
    meta = {CLASS_SOURCE: THE_DATA if is_known else origin}
    return member.with_meta(dataset_meta={"classes": names}, **meta)
