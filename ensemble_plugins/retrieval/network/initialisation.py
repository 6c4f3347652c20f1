"""Two ways to start an embedder from the trunk's features, before any label is used."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ensemble_plugins.core.checks import check_choice, check_count
from ensemble_plugins.retrieval.losses.diversity import DIVERSITY_LOSSES
from ensemble_plugins.retrieval.network.embedder import BIEREmbedder, find_embedder

# Added to each variance, in units of their mean. Full whitening would magnify noise.
_SHRINKAGE = 3


def _checked(embedder: BIEREmbedder, features: Tensor) -> Tensor:
    features = features.detach().to(embedder.weights[0])
    if not all(part.isfinite().all() and part.any() for part in embedder.parts(features)):
        raise ValueError("the features are empty, all zero or not finite: check the trunk")
    return features


@torch.no_grad()
def whiten(embedder: nn.Module, features: Tensor) -> None:
    """Start the embedder as a random rotation of the features' whitened principal components.

    ``features`` is the trunk's output, ``(images, in_features)``. A few thousand images are enough.
    """
    embedder = find_embedder(embedder)
    parts = embedder.parts(_checked(embedder, features))
    for weight, part in zip(embedder.weights, parts, strict=True):
        part = part.float()
        variances, axes = torch.linalg.eigh(part.T @ part / len(part))
        components = (axes / (variances + _SHRINKAGE * variances.mean()).sqrt()).T[-len(weight) :]
        rotation = nn.init.orthogonal_(part.new_empty(len(weight), len(components)))
        weight.copy_(F.normalize(rotation @ components))


@torch.enable_grad()
def diversify(
    embedder: nn.Module, features: Tensor, diversity: str = "activation", steps: int = 100
) -> None:
    """Start the embedder as BIER does: minimise a diversity loss alone, on fixed features."""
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
