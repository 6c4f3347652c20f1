"""What an ensemble adds on one layer of a classifier: a diversity loss, or member classifiers."""

from collections.abc import Sequence
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ensemble_plugins.classification.ensemble.settings import Settings
from ensemble_plugins.core import diversity, ranks

_POSITIONS = 16


class MemberClassifiers(nn.Module):
    """A linear classifier for each member of an earlier layer. Folding drops them."""

    def __init__(self, members: Sequence[Tensor], classes: int) -> None:
        super().__init__()
        # A small map is read whole, as the layer after it would. A larger one is averaged.
        positions = members[0].shape[2]
        self.positions = positions if positions <= _POSITIONS else 1
        self.weights = nn.ParameterList(
            0.01 * torch.randn(classes, member.shape[1] * self.positions) for member in members
        )
        self.bias = nn.Parameter(torch.zeros(len(members) * classes))

    def forward(self, members: Sequence[Tensor]) -> Tensor:
        """Return ``(members, batch, classes)`` logits of ``(batch, width, positions)`` members."""
        logits = [
            F.linear(F.adaptive_avg_pool1d(member, self.positions).flatten(1), weight)
            for member, weight in zip(members, self.weights, strict=True)
        ]
        return diversity.at_least_float32(torch.stack(logits)) + self.bias.view(len(logits), 1, -1)


class LayerDiversity(nn.Module):
    """The loss, with any regressors. timm neither optimises nor saves a criterion's parameters."""

    def __init__(self, settings: Settings, sizes: Sequence[int]) -> None:
        super().__init__()
        self.kind, self.relative = settings.diversity, settings.diversity_scaling == "relative"
        self.adversaries = diversity.Adversaries(sizes) if self.kind == "adversarial" else None
        # A regressor's unit rows can all align, which makes this loss d² times the activation loss.
        self.unit = fmean(sizes) ** 2 if self.adversaries else 1.0

    def forward(self, members: Sequence[Tensor], logits: Tensor) -> Tensor:
        """Return the plain loss, a mean over images, of ``(batch, width, positions)`` members."""
        if self.kind == "disagreement":
            return diversity.disagreement_loss(logits)
        if self.kind.endswith("correlation"):
            return diversity.correlation_loss(logits, absolute=self.kind.startswith("absolute"))
        if self.adversaries is None:
            return diversity.activation_loss(members, per_dimension=self.relative)
        return self.adversaries([member.mean(2) for member in members])

    def scaled(self, loss: Tensor, members: int, classes: int, gain: Tensor | float) -> Tensor:
        """Return the term to train on, from the plain loss of the whole batch.

        ``gain`` is the mean squared row norm of the classifier that reads these members.
        """
        if not self.relative or self.kind == "disagreement":
            return loss
        if self.kind.endswith("correlation"):
            return classes / max(1, members * (members - 1)) * loss
        if loss.requires_grad and ranks.world_size() > 1:  # the logarithm is the joined batch's
            loss = ranks.mean_over_ranks(loss)
        # Both are quartic in the activations. The gain puts them in units of logits, whatever the
        # backbone's scale, and the logarithm bounds the pull on large ones. A plain logarithm,
        # without the 1, would pull harder as a member fades, and kill it.
        return loss.sign() * (gain**2 * loss.abs() / self.unit).log1p()
