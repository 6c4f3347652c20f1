"""Boosted embedding ensembles (BIER) for pytorch-metric-learning and faiss."""

from ensemble_plugins.retrieval.bier import BIERLoss
from ensemble_plugins.retrieval.boosted import BoostedLoss
from ensemble_plugins.retrieval.calculator import RecallCalculator
from ensemble_plugins.retrieval.diversity import ActivationLoss, AdversarialLoss
from ensemble_plugins.retrieval.embedder import BIEREmbedder
from ensemble_plugins.retrieval.evaluation import evaluate
from ensemble_plugins.retrieval.initialisation import diversify, whiten
from ensemble_plugins.retrieval.miner import BoostingMiner
from ensemble_plugins.retrieval.pair_losses import BinomialDevianceLoss, SquaredContrastiveLoss
from ensemble_plugins.retrieval.substitution import allow_in_cross_batch_memory
from ensemble_plugins.retrieval.trunk import MultiDepthTrunk

allow_in_cross_batch_memory(BIERLoss, BinomialDevianceLoss, BoostedLoss, SquaredContrastiveLoss)

__all__ = [
    "ActivationLoss",
    "AdversarialLoss",
    "BIEREmbedder",
    "BIERLoss",
    "BinomialDevianceLoss",
    "BoostedLoss",
    "BoostingMiner",
    "MultiDepthTrunk",
    "RecallCalculator",
    "SquaredContrastiveLoss",
    "diversify",
    "evaluate",
    "whiten",
]
