"""Embedding ensembles, BIER among them, for pytorch-metric-learning and faiss."""

from typing import TYPE_CHECKING, Any

from ensemble_plugins.retrieval.host.substitution import allow_in_wrappers
from ensemble_plugins.retrieval.losses.bier import BIERLoss
from ensemble_plugins.retrieval.losses.boosted import BoostedLoss
from ensemble_plugins.retrieval.losses.distillation import SimilarityDistillationLoss
from ensemble_plugins.retrieval.losses.diversity import ActivationLoss, AdversarialLoss
from ensemble_plugins.retrieval.losses.miner import BoostingMiner
from ensemble_plugins.retrieval.losses.pair_losses import (
    BinomialDevianceLoss,
    SquaredContrastiveLoss,
)
from ensemble_plugins.retrieval.losses.split_head import SplitHeadLoss
from ensemble_plugins.retrieval.losses.teacher import TeacherLoss
from ensemble_plugins.retrieval.network.embedder import BIEREmbedder
from ensemble_plugins.retrieval.network.initialisation import diversify, whiten
from ensemble_plugins.retrieval.network.trunk import MultiDepthTrunk
from ensemble_plugins.retrieval.search.calculator import RecallCalculator
from ensemble_plugins.retrieval.search.evaluation import evaluate

if TYPE_CHECKING:
    from ensemble_plugins.app.gallery.gallery import Gallery

allow_in_wrappers(BIERLoss, BinomialDevianceLoss, BoostedLoss, SquaredContrastiveLoss)

__all__ = [
    "ActivationLoss",
    "AdversarialLoss",
    "BIEREmbedder",
    "BIERLoss",
    "BinomialDevianceLoss",
    "BoostedLoss",
    "BoostingMiner",
    "Gallery",
    "MultiDepthTrunk",
    "RecallCalculator",
    "SimilarityDistillationLoss",
    "SplitHeadLoss",
    "SquaredContrastiveLoss",
    "TeacherLoss",
    "diversify",
    "evaluate",
    "whiten",
]


def __getattr__(name: str) -> Any:
    if name != "Gallery":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ensemble_plugins.app.gallery.gallery import Gallery

    return Gallery
