"""The two published pair losses that pytorch-metric-learning lacks."""

from typing import Any

import torch.nn.functional as F
from pytorch_metric_learning.distances import BaseDistance, CosineSimilarity
from pytorch_metric_learning.losses import GenericPairLoss
from torch import Tensor

from ensemble_plugins.core.diversity import at_least_float32


class _SimilarityPairLoss(GenericPairLoss):
    """A loss for each pair. The reducer sees positives and negatives separately."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(mat_based_loss=False, **kwargs)
        if not self.distance.is_inverted:
            raise ValueError(
                f"{type(self).__name__} needs a similarity such as CosineSimilarity, "
                f"got {type(self.distance).__name__}"
            )

    def pair_loss(self, similarities: Tensor, *, positive: bool) -> Tensor:
        raise NotImplementedError

    def _compute_loss(self, positives: Any, negatives: Any, pairs: tuple[Tensor, ...]) -> dict:
        losses = self.zero_losses()
        for kind, values, indices in (("pos", positives, pairs[:2]), ("neg", negatives, pairs[2:])):
            if len(values):
                losses[f"{kind}_loss"] = {
                    "losses": self.pair_loss(at_least_float32(values), positive=kind == "pos"),
                    "indices": indices,
                    "reduction_type": f"{kind}_pair",
                }
        return losses

    def get_default_distance(self) -> BaseDistance:
        return CosineSimilarity()

    def _sub_loss_names(self) -> list[str]:
        return ["pos_loss", "neg_loss"]


class BinomialDevianceLoss(_SimilarityPairLoss):
    """softplus(-z), with z = ``scale`` · (s - ``threshold``) · c for a pair of similarity s.

    Args:
        scale: the slope for positive pairs.
        threshold: the similarity that separates the two kinds of pair.
        negative_cost: c is 1 for a positive pair, and minus this for a negative one.
    """

    def __init__(
        self, scale: float = 2.0, threshold: float = 0.5, negative_cost: float = 25.0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.scale, self.threshold, self.negative_cost = scale, threshold, negative_cost

    def slope(self, *, positive: bool) -> float:
        """Return dz/ds."""
        return self.scale * (1 if positive else -self.negative_cost)

    def margins(self, similarities: Tensor, *, positive: bool) -> Tensor:
        return self.slope(positive=positive) * (similarities - self.threshold)

    def pair_loss(self, similarities: Tensor, *, positive: bool) -> Tensor:
        return F.softplus(-self.margins(similarities, positive=positive))


class SquaredContrastiveLoss(_SimilarityPairLoss):
    """(s - 1)² for a positive pair of similarity s, and max(0, s - ``margin``) for a negative.

    Args:
        margin: the similarity below which a negative pair costs nothing.
    """

    def __init__(self, margin: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.margin = margin

    def pair_loss(self, similarities: Tensor, *, positive: bool) -> Tensor:
        return (similarities - 1).square() if positive else F.relu(similarities - self.margin)
