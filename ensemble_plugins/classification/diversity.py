"""A diversity loss on one layer of a classifier."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ensemble_plugins.classification.settings import Settings
from ensemble_plugins.core import diversity


class LayerDiversity(nn.Module):
    """The loss, with the regressors or auxiliary classifiers that it needs on this layer.

    They live in the model because timm neither optimises nor saves a criterion's parameters.
    ``classes`` is given for an earlier layer, which has no logits of its own.
    """

    def __init__(self, settings: Settings, sizes: Sequence[int], classes: int | None) -> None:
        super().__init__()
        self.kind, self.relative = settings.diversity, settings.diversity_scaling == "relative"
        self.adversaries = diversity.Adversaries(sizes) if self.kind == "adversarial" else None
        self.classifiers = None
        if classes and self.kind not in ("activation", "adversarial"):
            self.classifiers = nn.ModuleList(nn.Linear(size, classes) for size in sizes)

    def auxiliary_logits(self, members: Sequence[Tensor]) -> Tensor | None:
        if self.classifiers is None:
            return None
        pairs = zip(self.classifiers, members, strict=True)
        logits = torch.stack([classifier(member.mean(2)) for classifier, member in pairs])
        return diversity.at_least_float32(logits)

    def forward(self, members: Sequence[Tensor], logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss to train on and its plain value, for ``(batch, width, positions)``."""
        count, _, classes = logits.shape
        if self.kind == "disagreement":
            loss = diversity.disagreement_loss(logits)
            return loss, loss.detach()
        if self.kind.endswith("correlation"):
            loss = diversity.correlation_loss(logits, absolute=self.kind.startswith("absolute"))
            scale = classes / max(1, count * (count - 1)) if self.relative else 1
            return scale * loss, loss.detach()
        if self.adversaries is None:
            loss = diversity.activation_loss(members, per_dimension=self.relative)
        else:
            loss = self.adversaries([member.mean(2) for member in members])
        # Both are quartic in the activations. Dividing by the value gives the gradient of the
        # logarithm, which is the same whatever their scale.
        size = loss.detach().abs().clamp(min=1e-12) if self.relative else 1
        return loss / size, loss.detach()
