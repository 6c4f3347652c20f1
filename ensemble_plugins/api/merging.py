"""Merging models in a user's own code."""

from collections.abc import Sequence
from typing import Any

from torch import nn


def distil(student: nn.Module, teachers: Sequence[nn.Module], **settings: Any) -> Any:
    """Return a timm training task in which ``student`` learns from ``teachers``.

    ``ensemble_plugins.classification.distillation.distil`` lists the ``settings``.
    """
    from ensemble_plugins.classification import distillation

    return distillation.distil(student, teachers, **settings)
