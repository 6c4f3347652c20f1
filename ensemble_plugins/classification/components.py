"""Registers the data set, model and metric with which mmengine's Runner trains a classifier."""

from ensemble_plugins.classification.dataset import ClassFolders, read_splits
from ensemble_plugins.classification.metric import EnsembleAccuracy
from ensemble_plugins.classification.model import TimmClassifier

__all__ = ["ClassFolders", "EnsembleAccuracy", "TimmClassifier", "read_splits"]
