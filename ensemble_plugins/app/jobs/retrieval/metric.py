"""The metric with which mmengine's Runner scores an embedding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device
from mmengine.evaluator import BaseMetric
from mmengine.registry import METRICS

from ensemble_plugins.app.jobs.retrieval.rejection import BestScores
from ensemble_plugins.core.checks import check_counts
from ensemble_plugins.core.measures import by_luck
from ensemble_plugins.retrieval.search import Items, search_metrics

_SHOWN = 5
FACTS = ("label", "query", "gallery", "camera")
"""What a search needs to know of an image beside its vector."""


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
        columns = [data_batch["data_samples"][key] for key in ("path", *FACTS)]
        for sample, path, *facts in zip(data_samples, *columns, strict=True):
            self.sizes = sample["sizes"]
            self.results.append((sample["vector"].float().cpu(), *(f.item() for f in facts), path))

    def compute_metrics(self, results: list[tuple[Any, ...]]) -> dict[str, float]:
        rows, *columns, paths = zip(*results, strict=True)
        vectors, facts = torch.stack(rows), [*map(torch.tensor, columns)]
        labels, queries, gallery, cameras = facts
        self.details = []
        asked = queries.nonzero()[:, 0].tolist()
        for query in asked[:: -(-len(asked) // _SHOWN)]:
            scores = (vectors @ vectors[query]).masked_fill(~gallery, -torch.inf)
            scores[(labels == labels[query]) & (cameras == cameras[query])] = -torch.inf
            best, nearest = scores.topk(min(_SHOWN, int(scores.isfinite().sum())))
            found = zip(
                nearest.tolist(),
                best.tolist(),
                (labels[nearest] == labels[query]).tolist(),
                strict=True,
            )
            hits = [{"path": paths[i], "score": score, "correct": hit} for i, score, hit in found]
            self.details.append({"path": paths[query], "neighbours": hits})
        wanted, held = (Items(vectors[m], labels[m], cameras[m]) for m in (queries, gallery))
        device = torch.device(get_device())
        metrics, first = search_metrics(wanted, held, self.ks, self.sizes, device)
        names = (self.dataset_meta or {}).get("classes") or range(int(labels.max()) + 1)
        scored = wanted.labels.numpy()[np.isfinite(first)]
        counts, right = np.bincount(scored), np.bincount(scored, first[np.isfinite(first)] == 1)
        self.per_class = {str(names[c]): float(right[c] / counts[c]) for c in counts.nonzero()[0]}
        same = held.labels.bincount(minlength=len(names))[wanted.labels] - gallery[queries].long()
        luck = by_luck(same.double().mean().item() / max(1, len(held.labels) - 1), len(first))
        self.is_at_chance = metrics.get("recall@1", 1) < min(1, luck)
        if self.threshold is None:
            return metrics
        return metrics | BestScores.of(vectors, *facts).errors(self.threshold)
