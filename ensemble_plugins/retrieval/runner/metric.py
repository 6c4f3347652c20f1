"""The metric with which mmengine's Runner scores an embedding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS

from ensemble_plugins.core.checks import check_counts
from ensemble_plugins.core.measures import by_luck
from ensemble_plugins.retrieval.search.evaluation import evaluate, recall_by_class
from ensemble_plugins.retrieval.search.rejection import BestScores

_SHOWN = 5


@METRICS.register_module()
class RetrievalMetric(BaseMetric):
    """All that ``evaluate`` returns. ``per_class`` then has each class's Recall@1.

    With a ``threshold`` for "not in the catalogue", it adds the false accepts and rejects.
    """

    default_prefix = ""

    def __init__(self, ks: Sequence[int] = (1, 2, 4, 8), threshold: float | None = None) -> None:
        super().__init__()
        check_counts("ks", ks)
        self.ks, self.threshold = ks, threshold

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        facts = [data_batch["data_samples"][key] for key in ("label", "query", "gallery", "path")]
        for sample, label, query, gallery, path in zip(data_samples, *facts, strict=True):
            self.sizes = sample["sizes"]
            row = sample["vector"].float().cpu(), int(label), bool(query), bool(gallery), path
            self.results.append(row)

    def compute_metrics(self, results: list[tuple[Any, ...]]) -> dict[str, float]:
        rows, *columns, paths = zip(*results, strict=True)
        vectors, (labels, queries, gallery) = torch.stack(rows), map(torch.tensor, columns)
        self.details = []
        asked = queries.nonzero()[:, 0].tolist()
        for query in asked[:: -(-len(asked) // _SHOWN)]:
            scores = (vectors @ vectors[query]).masked_fill(~gallery, -torch.inf)
            scores[query] = -torch.inf
            best, nearest = scores.topk(min(_SHOWN, int(scores.isfinite().sum())))
            found = zip(
                nearest.tolist(),
                best.tolist(),
                (labels[nearest] == labels[query]).tolist(),
                strict=True,
            )
            hits = [{"path": paths[i], "score": score, "correct": hit} for i, score, hit in found]
            self.details.append({"path": paths[query], "neighbours": hits})
        wanted, apart = vectors[queries], not gallery.all()
        held, device = vectors[gallery] if apart else wanted, torch.device(get_device())
        numbers = labels[queries].numpy(), labels[gallery if apart else queries].numpy()
        searched: dict[str, Any] = {"gallery": held, "gallery_labels": numbers[1]} if apart else {}
        metrics = evaluate(wanted, numbers[0], self.ks, sizes=self.sizes, device=device, **searched)
        names = (self.dataset_meta or {}).get("classes") or range(int(labels.max()) + 1)
        recalls = recall_by_class(wanted, held, numbers, device)
        self.per_class = {str(names[number]): recall for number, recall in recalls.items()}
        same = np.bincount(numbers[1], minlength=int(labels.max()) + 1)[numbers[0]] - (not apart)
        luck = by_luck(float(same.mean()) / max(1, len(held) - (not apart)), len(wanted))
        self.is_at_chance = metrics.get("recall@1", 1) < min(1, luck)
        if self.threshold is None:
            return metrics
        return metrics | BestScores.of(vectors, labels, queries, gallery).errors(self.threshold)
