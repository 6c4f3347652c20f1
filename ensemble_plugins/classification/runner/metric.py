"""The metric with which mmengine's Runner scores a classifier."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS
from torch import Tensor

from ensemble_plugins.core.measures import agreement, calibration_bins, classifier_measures


@METRICS.register_module()
class EnsembleAccuracy(BaseMetric):
    """Accuracy, likelihood and calibration, and for an ensemble how its members do."""

    default_prefix = ""

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        self.results += [[value.cpu() for value in sample["row"]] for sample in data_samples]

    def compute_metrics(self, results: list[list[Tensor]]) -> dict[str, float]:
        logits, members, labels = map(torch.stack, zip(*results, strict=True))
        members = members.transpose(0, 1)
        classes = self.dataset_meta["classes"]
        winners = members.log_softmax(2)[:, torch.arange(len(labels)), labels].argmax(0)
        wins = torch.bincount(
            winners * len(classes) + labels, minlength=len(members) * len(classes)
        )
        self.details = {
            "classes": classes,
            "calibration": calibration_bins(logits, labels).tolist(),
            "agreement": agreement(members).tolist(),
            "wins": wins.view(len(members), -1).tolist(),
        }
        right = logits.argmax(1) == labels
        self.per_class = {
            classes[label]: right[labels == label].double().mean().item()
            for label in labels.unique().tolist()
        }
        return classifier_measures(logits, members, labels)
