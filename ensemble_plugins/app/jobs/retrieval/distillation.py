"""The members of a merge, as teachers of a ``TimmEmbedder``."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ensemble_plugins.core.checks import check_weight
from ensemble_plugins.core.sizes import height_and_width
from ensemble_plugins.retrieval import SimilarityDistillationLoss
from ensemble_plugins.teachers.frozen import Teachers
from ensemble_plugins.teachers.teacher import Teacher


class Distillation:
    """The keywords are those of ``merge.distil``.

    Args:
        weight: of the distillation loss.
        label_weight: of the student's own loss, which reads the labels.
        settings: ``objective`` and ``sigma``, as for ``SimilarityDistillationLoss``.
    """

    def __init__(
        self,
        student: Any,
        models: Sequence[Any],
        *,
        weight: float = 1.0,
        label_weight: float = 0.0,
        **settings: Any,
    ) -> None:
        check_weight("weight", weight)
        check_weight("label_weight", label_weight)
        self.models = [model.eval() for model in models]
        frozen = [
            Teacher(m.network(), m.preprocessing, height_and_width(m.image_size)) for m in models
        ]
        self.teachers = Teachers(frozen, student.preprocessing)
        self.weight, self.label_weight = weight, label_weight
        self.criterion = SimilarityDistillationLoss(**settings)

    def __deepcopy__(self, memo: dict[int, object]) -> "Distillation":
        return self  # a moving average of the student needs none of its own

    def inputs(self, images: Tensor) -> list[tuple[Any, Tensor]]:
        """Return each model with the student's images as it would see them."""
        pairs = zip(self.models, self.teachers.teachers, strict=True)
        return [(model, each.adapt(images, self.teachers.normalisation)) for model, each in pairs]
