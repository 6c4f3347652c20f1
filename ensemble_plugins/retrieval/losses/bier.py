"""Boosting and diversity together."""

from typing import Any

import torch
from pytorch_metric_learning.losses import BaseMetricLossFunction, MultiSimilarityLoss
from torch import Tensor, nn

from ensemble_plugins.core.checks import check_choice, check_weight
from ensemble_plugins.retrieval.losses.base import reduced
from ensemble_plugins.retrieval.losses.boosted import BoostedLoss
from ensemble_plugins.retrieval.losses.diversity import DIVERSITY_LOSSES, AdversarialLoss
from ensemble_plugins.retrieval.network.embedder import find_embedder

DEFAULT_DIVERSITY_WEIGHTS = {"activation": 0.02, "adversarial": 0.01, "none": 0.0}


class BIERLoss(BoostedLoss):
    """``BoostedLoss`` plus a diversity loss.

    Args:
        embedder: the ``BIEREmbedder``, whose raw activations the diversity loss needs. Its
            parameters stay its own.
        base_loss: a PML loss, by default multi-similarity.
        diversity: ``"activation"``, ``"adversarial"`` or ``"none"``.
        diversity_weight: the paper's λ_div: the diversity loss's weight, relative to the loss of
            one member. By default it is 0.02, or 0.01 for the adversarial loss, whose value -L
            counts as -log(1 + L).
        **kwargs: those of ``BoostedLoss``.
    """

    def __init__(
        self,
        embedder: nn.Module,
        base_loss: BaseMetricLossFunction | None = None,
        diversity: str = "activation",
        diversity_weight: float | None = None,
        **kwargs: Any,
    ) -> None:
        check_choice("diversity", diversity, DEFAULT_DIVERSITY_WEIGHTS)
        base_loss = MultiSimilarityLoss() if base_loss is None else base_loss
        super().__init__(find_embedder(embedder).sizes, base_loss, **kwargs)
        default = DEFAULT_DIVERSITY_WEIGHTS[diversity]
        self.diversity_weight = default if diversity_weight is None else diversity_weight
        check_weight("diversity_weight", self.diversity_weight)
        self.diversity = None if diversity == "none" else DIVERSITY_LOSSES[diversity](embedder)
        self._latest: Tensor | None = None

    def compute_loss(self, *arguments: Any) -> dict[str, Any]:  # type: ignore[override]
        losses = super().compute_loss(*arguments)
        if self.diversity is not None:
            embeddings, labels, _, ref_emb, _ = arguments
            # It grows a hundredfold as the regressors learn, and would drown the base loss.
            bounded = isinstance(self.diversity, AdversarialLoss)
            value = self.diversity.of_batch(embeddings, labels, ref_emb, logarithmic=bounded)
            # The members' losses are summed, so the balance holds for any number of them.
            losses["diversity"] = reduced(len(self.sizes) * self.diversity_weight * value)
            self._latest = value.detach()
        return losses

    def terms(self, total: Tensor) -> dict[str, Tensor]:
        """Split the last call's result into the members' loss and the unweighted diversity loss."""
        value = torch.zeros_like(total) if self._latest is None else self._latest
        members = total.detach() - len(self.sizes) * self.diversity_weight * value
        return {"members": members, "diversity": value}
