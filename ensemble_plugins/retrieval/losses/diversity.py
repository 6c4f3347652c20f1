"""The diversity losses as pytorch-metric-learning losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ensemble_plugins.core.diversity import Adversaries, activation_loss
from ensemble_plugins.core.ranks import mean_over_ranks, world_size
from ensemble_plugins.retrieval.losses.base import CompositeLoss, reduced
from ensemble_plugins.retrieval.network.embedder import BIEREmbedder, check_sizes, find_embedder


def _are_two_views(labels: Tensor | None, images: int) -> bool:
    """``SelfSupervisedLoss`` joins two views of one rank's batch, and labels them by position."""
    return labels is not None and labels.cpu().equal(torch.arange(images).repeat(2))


def _ranks_gathered(images: int, embeddings: Tensor, labels: Any, ref_emb: Tensor) -> int:
    """Return how many ranks' embeddings ``DistributedLossWrapper`` has joined, or 1."""
    gathered = (ranks := world_size()) * images
    if len(embeddings) == gathered or (ref_emb.requires_grad and len(ref_emb) == gathered):
        return 1 if ranks == 2 and _are_two_views(labels, images) else ranks
    return 1


class DiversityLoss(CompositeLoss):
    """A loss on the members before they are normalised. Labels are not used.

    Give ``embedder``, and the loss acts on its raw activations for the batch that it saw last,
    with no gradient to the trunk. The inputs are scaled to a mean square of 1 first, so that one
    weight suits any trunk. Or give ``sizes``, and it acts on the tensor that it is called with.
    """

    def __init__(
        self,
        embedder: nn.Module | None = None,
        *,
        sizes: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if embedder is None and sizes is None:
            raise ValueError("give the embedder, or the members' widths as sizes=")
        # In a list, so that the embedder's parameters do not become the loss's.
        self._embedder = [] if embedder is None else [find_embedder(embedder)]
        self.sizes = self._embedder[0].sizes if sizes is None else check_sizes(sizes)

    def of_members(self, members: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError

    def of_activations(self, activations: Tensor) -> Tensor:
        if activations.shape[1] != sum(self.sizes):
            raise ValueError(f"sizes={self.sizes} do not sum to the width {activations.shape[1]}")
        return self.of_members(activations.split(list(self.sizes), dim=1))

    def of_features(self, embedder: BIEREmbedder, features: Tensor) -> Tensor:
        scale = features.square().mean().sqrt().clamp(min=1e-12)
        return self.of_activations(embedder.activations(features / scale))

    def compute_loss(
        self, embeddings: Tensor, labels: Any, indices_tuple: Any, ref_emb: Tensor, ref_labels: Any
    ) -> dict[str, Any]:
        return {"loss": reduced(self.of_batch(embeddings, labels, ref_emb))}

    def of_batch(
        self, embeddings: Tensor, labels: Any, ref_emb: Tensor, *, logarithmic: bool = False
    ) -> Tensor:
        """Return the loss L, or ±log(1 + |L|)."""
        ranks = 1
        if self._embedder:
            features = self._embedder[0].latest_features()
            loss = self.of_features(self._embedder[0], features)
            ranks = _ranks_gathered(len(features), embeddings, labels, ref_emb)
        else:
            loss = self.of_activations(embeddings)
        if logarithmic:
            loss = mean_over_ranks(loss) if ranks > 1 else loss
            loss = loss.sign() * loss.abs().log1p()
        # DistributedLossWrapper multiplies the loss by the number of ranks. This term sees one
        # rank's batch, which DDP already averages.
        return loss / ranks


class ActivationLoss(DiversityLoss):
    """The mean over pairs of members of ‖x_m‖² · ‖x_n‖² / (d_m · d_n).

    Args:
        embedder: the ``BIEREmbedder``, on whose raw activations it acts.
        sizes: or the members' widths, to act on the tensor that it is called with.
    """

    def of_members(self, members: Sequence[Tensor]) -> Tensor:
        return activation_loss(members)


class AdversarialLoss(DiversityLoss):
    """Regressors learn to predict one member from another, and the members learn to stop them.

    The regressors are this loss's parameters: give them to an optimiser.

    Args:
        embedder: the ``BIEREmbedder``, on whose raw activations it acts.
        sizes: or the members' widths, to act on the tensor that it is called with.
    """

    def __init__(
        self,
        embedder: nn.Module | None = None,
        *,
        sizes: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(embedder, sizes=sizes, **kwargs)
        self.adversaries = Adversaries(self.sizes)

    def of_members(self, members: Sequence[Tensor]) -> Tensor:
        return self.adversaries(members)


DIVERSITY_LOSSES = {"activation": ActivationLoss, "adversarial": AdversarialLoss}
