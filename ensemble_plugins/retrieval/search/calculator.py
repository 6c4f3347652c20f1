"""Recall@K for pytorch-metric-learning's testers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from pytorch_metric_learning.utils import accuracy_calculator as host
from torch import Tensor

from ensemble_plugins.core.checks import check_counts

_STOCK_METRICS = ("precision_at_1", "r_precision", "mean_average_precision_at_r")


class RecallCalculator(host.AccuracyCalculator):
    """An ``AccuracyCalculator`` with ``recall_at_K`` for each of ``ks``.

    By default it leaves the clustering metrics out, and keeps only as many neighbours as the
    metrics need. The stock default keeps all of them.

    Args:
        ks: the values of K.
        **kwargs: those of ``AccuracyCalculator``.
    """

    def __init__(self, ks: Sequence[int] = (1, 2, 4, 8), **kwargs: Any) -> None:
        check_counts("ks", ks)
        self.ks, self.recalls = tuple(ks), [f"recall_at_{k}" for k in ks]
        for k, name in zip(ks, self.recalls, strict=True):  # the host finds metrics by this prefix
            setattr(self, f"calculate_{name}", partial(self._recall, k))
        defaults = {"include": (*self.recalls, *_STOCK_METRICS), "k": "max_bin_count"}
        super().__init__(**defaults | kwargs)

    def requires_knn(self) -> list[str]:
        return super().requires_knn() + self.recalls

    def determine_k(self, bin_counts: Tensor, gallery_size: int, ref_includes_query: bool) -> int:
        needed = max(super().determine_k(bin_counts, gallery_size, ref_includes_query), *self.ks)
        # Beyond the gallery faiss pads with -1, which the host reads as the last item.
        return min(needed, gallery_size - ref_includes_query)

    def _recall(
        self,
        k: int,
        knn_labels: Tensor,
        query_labels: Tensor,
        not_lone_query_mask: Tensor,
        **rest: Any,
    ) -> Any:
        found, wanted = host.try_getting_not_lone_labels(
            knn_labels, query_labels, not_lone_query_mask
        )
        if found is None:
            return host.nan_accuracy(rest["label_counts"][0], self.return_per_class)
        hits = self.label_comparison_fn(wanted[:, None], found[:, :k]).any(1).double()
        return host.maybe_get_avg_of_avgs(
            hits, wanted[:, None], self.avg_of_avgs, self.return_per_class
        )
