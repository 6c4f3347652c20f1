"""Telling a query whose product is in the catalogue from one whose product is not."""

from typing import NamedTuple

import torch
from torch import Tensor

_SCORES_AT_ONCE = 1 << 24


class BestScores(NamedTuple):
    """Each query's best cosine with its own class, and as if that class were not there."""

    own: Tensor
    other: Tensor

    @classmethod
    def of(
        cls, vectors: Tensor, labels: Tensor, queries: Tensor, gallery: Tensor, cameras: Tensor
    ) -> "BestScores":
        """``queries`` and ``gallery`` are masks over the unit vectors. ``Items`` has the rest."""
        own, other = [], []
        for rows in queries.nonzero()[:, 0].split(max(1, _SCORES_AT_ONCE // len(vectors))):
            scores = (vectors[rows] @ vectors.T).masked_fill_(~gallery, -torch.inf)
            same = labels[rows, None] == labels
            matches = same & (cameras[rows, None] != cameras)
            own.append(scores.masked_fill(~matches, -torch.inf).amax(1))
            other.append(scores.masked_fill(same, -torch.inf).amax(1))
        return cls(*(best[best.isfinite()] for best in map(torch.cat, (own, other))))

    def errors(self, threshold: float) -> dict[str, float]:
        return {
            "false_accepts": (self.other >= threshold).double().mean().item(),
            "false_rejects": (self.own < threshold).double().mean().item(),
        }

    def balanced_threshold(self) -> float:
        """Return the threshold, midway between two scores, at which the error rates are closest."""
        scores = torch.cat(self).double().unique()
        tried = (scores[1:] + scores[:-1]) / 2 if len(scores) > 1 else scores
        rejects, refused = (
            torch.searchsorted(part.double().sort().values, tried) / len(part) for part in self
        )
        return tried[(rejects - (1 - refused)).abs().argmin()].item()
