"""Mining by the ensemble's mistakes."""

from collections.abc import Sequence
from typing import Any

from pytorch_metric_learning.distances import BaseDistance, CosineSimilarity
from pytorch_metric_learning.miners import BaseMiner
from pytorch_metric_learning.utils.loss_and_miner_utils import get_all_pairs_indices
from torch import Tensor

from ensemble_plugins.core.boosting import join_members
from ensemble_plugins.retrieval.network.embedder import check_sizes


class BoostingMiner(BaseMiner):
    """Picks the pairs that the ensemble puts on the wrong side of a threshold, or close to it.

    Args:
        sizes: each member's width. Not needed for a ``BIEREmbedder``'s output.
        threshold: the similarity that should separate positive from negative pairs.
        margin: pairs on the correct side of the threshold by more than this are left out.
    """

    def __init__(
        self,
        sizes: Sequence[int] | None = None,
        threshold: float = 0.5,
        margin: float = 0.1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.sizes = None if sizes is None else check_sizes(sizes)
        self.threshold, self.margin = threshold, margin

    def mine(
        self, embeddings: Tensor, labels: Tensor, ref_emb: Tensor, ref_labels: Tensor
    ) -> tuple[Tensor, ...]:
        if self.sizes:
            embeddings, ref_emb = (join_members(e, self.sizes) for e in (embeddings, ref_emb))
        too_far = self.distance.margin(self.distance(embeddings, ref_emb), self.threshold)
        anchors, positives, other_anchors, negatives = get_all_pairs_indices(labels, ref_labels)
        missed = too_far[anchors, positives] > -self.margin
        confused = too_far[other_anchors, negatives] < self.margin
        return anchors[missed], positives[missed], other_anchors[confused], negatives[confused]

    def get_default_distance(self) -> BaseDistance:
        return CosineSimilarity()
