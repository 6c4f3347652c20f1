"""Scoring a classifier that gives several labels an image, and fitting its thresholds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from sklearn import metrics
from torch import Tensor

from ensemble_plugins.core.measures import agreement, calibration_bins, calibration_error
from ensemble_plugins.core.multi_label import as_single_label, as_two_classes

UNFITTED = 0.5
"""The threshold of a model that had no validation images."""
_LEAST_POSITIVES = 10
MISTAKES_KEPT = 24


def _best_threshold(truth: np.ndarray, scores: np.ndarray) -> float:
    """Return the threshold with the highest F1, midway between two scores."""
    precision, recall, tried = metrics.precision_recall_curve(truth, scores)
    best = (precision * recall / (precision + recall).clip(1e-12))[:-1].argmax()
    return float(tried[best] + (tried[best - 1] if best else 0)) / 2


def fit_thresholds(logits: Tensor, labels: Tensor) -> list[float]:
    """Return each label's threshold, from ``(samples, labels)`` logits and 0/1 labels.

    A label with too few images to place its own takes the one that is best over all the labels.
    """
    truth, scores = labels.numpy() > 0, logits.double().sigmoid().numpy()
    shared = _best_threshold(truth.ravel(), scores.ravel()) if truth.any() else UNFITTED
    return [
        _best_threshold(own, said) if own.sum() >= _LEAST_POSITIVES else shared
        for own, said in zip(truth.T, scores.T, strict=True)
    ]


def average_precisions(logits: Tensor, labels: Tensor) -> dict[int, float]:
    """Return the average precision of each label that some image has, by its number."""
    return {
        number: float(metrics.average_precision_score(labels[:, number], logits[:, number]))
        for number in labels.any(0).nonzero()[:, 0].tolist()
    }


def multi_label_scores(
    logits: Tensor,
    members: Tensor,
    labels: Tensor,
    thresholds: Sequence[float],
    classes: Sequence[str],
    paths: Sequence[str],
) -> tuple[dict[str, float], dict[str, Any]]:
    """Return the measures, and the details for a report.

    ``members`` is ``(members, samples, labels)``. The means over labels leave out those that no
    image has.
    """
    if not (precisions := average_precisions(logits, labels)):
        raise ValueError("no scored image has any label: add some that have")
    truth, scores = labels.numpy() > 0, logits.double().sigmoid().numpy()
    said, present = scores >= np.array(thresholds), [*precisions]
    by_label = metrics.precision_recall_fscore_support(truth, said, zero_division=0)
    pairs = as_single_label(logits, labels)
    bins = calibration_bins(*pairs)
    measures = {
        "map": np.mean([*precisions.values()]),
        "macro_f1": by_label[2][present].mean(),
        "micro_f1": metrics.f1_score(truth, said, average="micro"),
        "nll": F.cross_entropy(*pairs),
        "calibration_error": calibration_error(bins),
    }
    if len(members) > 1:
        each = [[*average_precisions(member, labels).values()] for member in members]
        measures["member_map"] = np.mean(each)

    def named(row: np.ndarray) -> str:
        return ", ".join(classes[number] for number in row.nonzero()[0].tolist()) or "no label"

    errors = (abs(scores - truth) * (said != truth)).max(1)
    worst = [row for row in (-errors).argsort()[:MISTAKES_KEPT] if errors[row]]
    columns = {"images": by_label[3], "precision": by_label[0], "recall": by_label[1]}
    columns |= {"F1": by_label[2], "threshold": np.array(thresholds)}
    details = {
        "labels": {
            classes[n]: {key: values[n].item() for key, values in columns.items()} | {"AP": ap}
            for n, ap in precisions.items()
        },
        "mistakes": [
            {
                "path": paths[row],
                "label": named(truth[row]),
                "predicted": named(said[row]),
                "score": errors[row].item(),
            }
            for row in worst
        ],
        "calibration": bins.tolist(),
        "agreement": agreement(as_two_classes(members)).tolist(),
    }
    return {name: float(value) for name, value in measures.items()}, details
