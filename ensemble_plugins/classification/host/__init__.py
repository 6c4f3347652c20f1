"""What is registered with timm, or substituted in it."""

from ensemble_plugins.classification.host.registry import CIFAR_MODELS, PREFIX
from ensemble_plugins.classification.host.substitution import substitute_tasks

__all__ = ["CIFAR_MODELS", "PREFIX", "substitute_tasks"]
