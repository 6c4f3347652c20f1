"""What a job's predictor says of one image, and what a user is shown of it.

A classifier gives ``log_scores`` by class, a detector ``detections``, an embedder a ``vector``.
With several labels an image, a classifier gives ``scores`` by label, and their ``thresholds``.
An image that could not be read has an ``error``.
"""

import heapq
import math
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch.utils._pytree import tree_leaves

Predictor = Callable[[Image.Image], dict[str, Any]]
_BOXES_COMPARED = 10


def is_finite(record: dict[str, Any]) -> bool:
    return all(math.isfinite(leaf) for leaf in tree_leaves(record) if isinstance(leaf, float))


def _by_score(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(items, key=lambda item: -item["score"])


def _with_labels(
    record: dict[str, Any], top_k: int | None, threshold: float | None
) -> dict[str, Any]:
    scores = record["scores"]
    least = dict(zip(scores, record["thresholds"], strict=True))
    best = sorted(scores, key=lambda label: -scores[label])[:top_k]
    labels = [n for n in best if scores[n] >= (least[n] if threshold is None else threshold)]
    return {"labels": labels, "scores": scores}


def shortlisted(
    record: dict[str, Any], top_k: int | None, threshold: float | None
) -> dict[str, Any]:
    """Return the record with its ``top_k`` best classes or boxes that reach ``threshold``."""
    least = -math.inf if threshold is None else threshold
    if "detections" in record:
        found = record["detections"] if top_k is None else _by_score(record["detections"])[:top_k]
        return {**record, "detections": [item for item in found if item["score"] >= least]}
    if "scores" in record:
        return _with_labels(record, top_k, threshold)
    if "log_scores" not in record:
        return record
    best = heapq.nlargest(top_k or 1, record["log_scores"].items(), key=lambda item: item[1])
    ranked = [{"label": label, "score": math.exp(value)} for label, value in best]
    top = [item for item in ranked if item["score"] >= least]
    answer = {"label": top[0]["label"] if top else None, "score": ranked[0]["score"]}
    return answer if top_k is None else {**answer, "top": top}


def _gap(ours: list[float], theirs: list[float]) -> float:
    if len(ours) != len(theirs):
        return math.inf
    a, b = torch.tensor(ours), torch.tensor(theirs)
    return ((a - b).abs().max() / a.abs().max().clamp(min=1)).item()


def _box_gap(box: dict[str, Any], others: list[dict[str, Any]]) -> float:
    gaps = (
        max(_gap(box["box"], other["box"]), abs(box["score"] - other["score"]))
        for other in others
        if other["label"] == box["label"]
    )
    return min(gaps, default=math.inf)


def record_difference(ours: dict[str, Any], theirs: dict[str, Any]) -> float:
    """Return how far two answers are apart, relative to the largest value where that exceeds 1."""
    if not is_finite(ours) or not is_finite(theirs):
        return math.nan
    if "detections" in ours:  # the surest alone, in any order: the rest hang on rounding
        sides = [_by_score(record["detections"]) for record in (ours, theirs)]
        pairs = zip(sides, reversed(sides), strict=True)
        return max((_box_gap(box, b) for a, b in pairs for box in a[:_BOXES_COMPARED]), default=0.0)
    if "vector" in ours:
        return _gap(ours["vector"], theirs["vector"])
    key = "scores" if "scores" in ours else "log_scores"
    if [*ours[key]] != [*theirs.get(key, ())] or ours.get("thresholds") != theirs.get("thresholds"):
        return math.inf
    return _gap(*([*record[key].values()] for record in (ours, theirs)))
