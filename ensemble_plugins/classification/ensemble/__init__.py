"""What turns a timm model into an ensemble, and back. It needs no mmengine."""

from ensemble_plugins.classification.ensemble.classifier_start import soften_new_classifier
from ensemble_plugins.classification.ensemble.distillation import (
    DistillationTask,
    LogitDistillation,
)
from ensemble_plugins.classification.ensemble.head import is_ensemble
from ensemble_plugins.classification.ensemble.settings import KEYWORDS
from ensemble_plugins.classification.ensemble.taps import classifier_layers
from ensemble_plugins.classification.ensemble.task import ensemble_weights

__all__ = [
    "KEYWORDS",
    "DistillationTask",
    "LogitDistillation",
    "classifier_layers",
    "ensemble_weights",
    "is_ensemble",
    "soften_new_classifier",
]
