"""Ensembles for timm. Importing this registers ``ensemble_<name>`` for every timm model."""

from ensemble_plugins.classification.folding import extract_branch, fold, wrap
from ensemble_plugins.classification.head import member_outputs
from ensemble_plugins.classification.members import MemberOutputs
from ensemble_plugins.classification.registry import register_ensembles
from ensemble_plugins.classification.task import EnsembleTask

register_ensembles()

__all__ = ["EnsembleTask", "MemberOutputs", "extract_branch", "fold", "member_outputs", "wrap"]
