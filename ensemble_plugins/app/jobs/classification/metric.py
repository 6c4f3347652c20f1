"""The metric with which mmengine's Runner scores a classifier."""

import statistics
from collections.abc import Sequence
from typing import Any

import torch
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS

from ensemble_plugins.app.jobs.classification.multi_label import (
    MISTAKES_KEPT,
    UNFITTED,
    multi_label_scores,
)
from ensemble_plugins.core.measures import agreement, by_luck, calibration_bins, classifier_measures


@METRICS.register_module()
class EnsembleAccuracy(BaseMetric):
    """Accuracy, likelihood and calibration, and for an ensemble how its members do.

    With several labels an image, mean average precision and F1 take the place of accuracy.
    """

    default_prefix = ""
    details: dict[str, Any]
    thresholds: Sequence[float] | None = None

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        paths = data_batch["data_samples"].get("path") or [""] * len(data_samples)
        for sample, path in zip(data_samples, paths, strict=True):
            self.thresholds = sample.get("thresholds")
            self.results.append([*(value.cpu() for value in sample["row"]), path])

    def compute_metrics(self, results: list[list[Any]]) -> dict[str, float]:
        *tensors, paths = zip(*results, strict=True)
        logits, members, labels = map(torch.stack, tensors)
        members = members.transpose(0, 1)
        classes = self.dataset_meta["classes"]
        if labels.ndim > 1:
            thresholds = self.thresholds or [UNFITTED] * len(classes)
            measures, self.details = multi_label_scores(
                logits, members, labels, thresholds, classes, paths
            )
            self.per_class = {name: own["AP"] for name, own in self.details["labels"].items()}
            rate = labels.sum().item() / (len(labels) * len(self.per_class))
            self.is_at_chance = measures["map"] < min(1, by_luck(rate, len(labels)))
            return measures
        winners = members.log_softmax(2)[:, torch.arange(len(labels)), labels].argmax(0)
        wins = torch.bincount(
            winners * len(classes) + labels, minlength=len(members) * len(classes)
        )
        scores, said = logits.softmax(1).max(1)
        pairs, counts = torch.stack([labels, said], 1).unique(dim=0, return_counts=True)
        right = said == labels
        surest = [row for row in scores.argsort(descending=True).tolist() if not right[row]]
        self.details = {
            "confusions": torch.cat([pairs, counts[:, None]], 1).tolist(),
            "mistakes": [
                {
                    "path": paths[row],
                    "label": classes[labels[row]],
                    "predicted": classes[said[row]],
                    "score": scores[row].item(),
                }
                for row in surest[:MISTAKES_KEPT]
            ],
            "classes": classes,
            "calibration": calibration_bins(logits, labels).tolist(),
            "agreement": agreement(members).tolist(),
            "wins": wins.view(len(members), -1).tolist(),
        }
        self.per_class = {
            classes[label]: right[labels == label].double().mean().item()
            for label in labels.unique().tolist()
        }
        balanced = statistics.fmean(self.per_class.values())
        self.is_at_chance = balanced < min(1, by_luck(1 / len(self.per_class), len(labels)))
        return classifier_measures(logits, members, labels) | {"balanced_accuracy": balanced}
