"""Fitting an embedder to the trunk's features: as a start, or in place of training it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ensemble_plugins.core.checks import check_choice, check_count
from ensemble_plugins.retrieval.losses.diversity import DIVERSITY_LOSSES
from ensemble_plugins.retrieval.network.embedder import BIEREmbedder, find_embedder

# Added to each variance, in units of their mean. Full whitening would magnify noise.
_SHRINKAGE = 3
_SHRINKAGE_WITH_LABELS = 0.5
_SHARE_BETWEEN_CLASSES = 0.15  # of their spread, which is whitened too, for the sake of new classes


def _checked(embedder: BIEREmbedder, features: Tensor) -> Tensor:
    features = features.detach().to(embedder.weights[0])
    if not all(part.isfinite().all() and part.any() for part in embedder.parts(features)):
        raise ValueError("the features are empty, all zero or not finite: check the trunk")
    return features


def _principal_components(features: Tensor, count: int) -> Tensor:
    variances, axes = torch.linalg.eigh(features.T @ features / len(features))
    return (axes / (variances + _SHRINKAGE * variances.mean()).sqrt()).T[-count:]


def _discriminant_components(features: Tensor, labels: Tensor, count: int) -> Tensor:
    """Whiten the spread within the classes, and keep the directions in which most is then left."""
    features = F.normalize(features)
    direction = F.normalize(features.mean(0), dim=0)  # leaving it out centres without a bias
    centring = torch.eye(len(direction)).to(direction) - torch.outer(direction, direction)
    features = features @ centring
    _, classes, sizes = labels.unique(return_inverse=True, return_counts=True)
    sums = features.new_zeros(len(sizes), features.shape[1]).index_add_(0, classes, features)
    total, between = features.T @ features, sums.T @ (sums / sizes[:, None])
    variances, axes = torch.linalg.eigh(total - (1 - _SHARE_BETWEEN_CLASSES) * between)
    variances = variances + _SHRINKAGE_WITH_LABELS * variances.mean()
    whitening = axes / variances.clamp(min=1e-12).sqrt()
    _, widest = torch.linalg.eigh(whitening.T @ total @ whitening)
    return (centring @ whitening @ widest[:, -count:]).T


@torch.no_grad()
def whiten(embedder: nn.Module, features: Tensor, labels: Tensor | None = None) -> None:
    """Make the embedder a rotation of the features' whitened principal components, in place.

    Args:
        embedder: a ``BIEREmbedder``.
        features: the trunk's output, ``(images, in_features)``. A few thousand images are enough.
        labels: the images' classes. Without them, the result is a start for training. With them,
            what varies within a class is damped, and the result is ready to deploy.
    """
    embedder = find_embedder(embedder)
    parts = embedder.parts(_checked(embedder, features))
    if labels is not None and labels.shape != features.shape[:1]:
        raise ValueError(f"expected {len(features)} labels, got the shape {tuple(labels.shape)}")
    for weight, part in zip(embedder.weights, parts, strict=True):
        with torch.autocast(part.device.type, enabled=False):
            if labels is None:
                components = _principal_components(part.float(), len(weight))
                rotation = nn.init.orthogonal_(components.new_empty(len(weight), len(components)))
            else:
                classes = labels.to(part.device)
                components = _discriminant_components(part.float(), classes, len(weight))
                # The rotation nearest to the present weights, so that runs of one start average.
                left, _, right = torch.linalg.svd(weight.float() @ components.T, False)
                rotation = left @ right
            weight.copy_(F.normalize(rotation @ components))


@torch.enable_grad()
def diversify(
    embedder: nn.Module, features: Tensor, diversity: str = "activation", steps: int = 100
) -> None:
    """Start the embedder as BIER does: minimise a diversity loss alone, on fixed features.

    Args:
        embedder: a ``BIEREmbedder``, which is changed in place.
        features: the trunk's output, ``(images, in_features)``.
        diversity: ``"activation"`` or ``"adversarial"``.
        steps: the number of Adam steps.
    """
    check_choice("diversity", diversity, DIVERSITY_LOSSES)
    check_count("steps", steps)
    embedder = find_embedder(embedder)
    features = _checked(embedder, features)
    loss = DIVERSITY_LOSSES[diversity](embedder).to(features.device)
    optimiser = torch.optim.Adam([*embedder.parameters(), *loss.parameters()], lr=1e-3)
    for _ in range(steps):
        batch = features[torch.randint(len(features), (128,))]
        optimiser.zero_grad()
        loss.of_features(embedder, batch).backward()
        optimiser.step()
    optimiser.zero_grad()
