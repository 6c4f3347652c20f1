"""Ensembles for timm. Importing this registers ``ensemble_<name>`` for every timm model."""

from ensemble_plugins.classification.ensemble.calibration import calibrate
from ensemble_plugins.classification.ensemble.classifier_start import linear_probe
from ensemble_plugins.classification.ensemble.folding import extract_branch, fold, wrap
from ensemble_plugins.classification.ensemble.head import member_outputs
from ensemble_plugins.classification.ensemble.members import MemberOutputs
from ensemble_plugins.classification.ensemble.settings import Settings
from ensemble_plugins.classification.ensemble.task import EnsembleTask
from ensemble_plugins.classification.host.mixup import Mixup
from ensemble_plugins.classification.host.registry import register_ensembles

register_ensembles()

__all__ = [
    "EnsembleTask",
    "MemberOutputs",
    "Mixup",
    "Settings",
    "calibrate",
    "extract_branch",
    "fold",
    "linear_probe",
    "member_outputs",
    "wrap",
]
