"""The trained models from which a ``TimmEmbedder`` learns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from ensemble_plugins.core.checks import check_count, check_weight
from ensemble_plugins.core.ranks import joined_batch
from ensemble_plugins.retrieval.losses.distillation import SimilarityDistillationLoss

if TYPE_CHECKING:
    from ensemble_plugins.retrieval.model import TimmEmbedder


def _seen_by(teacher: "TimmEmbedder", student: "TimmEmbedder", images: Tensor) -> Tensor:
    """Return the student's normalised images in the teacher's normalisation and size."""
    ours, theirs = student.data_preprocessor, teacher.data_preprocessor
    pixels = images * ours.std + ours.mean
    if teacher.image_size != student.image_size:
        pixels = F.interpolate(pixels, teacher.image_size, mode="bicubic", antialias=True)
    return theirs.scale(pixels)


class Teachers:
    """No module, so that they stay out of the student's weights, and in evaluation mode.

    Args:
        weight: of the distillation loss.
        label_weight: of the student's own loss, which reads the labels.
        objective, sigma: as for ``SimilarityDistillationLoss``.
    """

    def __init__(
        self,
        models: Sequence["TimmEmbedder"],
        *,
        weight: float = 1.0,
        label_weight: float = 0.0,
        objective: str = "squared",
        sigma: float = 1.0,
    ) -> None:
        check_count("the number of teachers", len(models))
        check_weight("weight", weight)
        check_weight("label_weight", label_weight)
        self.models = [model.eval() for model in models]
        self.weight, self.label_weight = weight, label_weight
        self.criterion = SimilarityDistillationLoss(objective, sigma)

    def __deepcopy__(self, memo: dict[int, object]) -> "Teachers":
        return self  # a moving average of the student needs none of its own

    def _beside(self, student: "TimmEmbedder") -> list["TimmEmbedder"]:
        device = student.data_preprocessor.mean.device
        return [
            m if m.data_preprocessor.mean.device == device else m.to(device) for m in self.models
        ]

    def continue_from(self, student: "TimmEmbedder", images: Tensor, outputs: Tensor) -> bool:
        """Return whether all share the frozen prefix with which the student made ``outputs``."""
        return all(
            model.continues_from(_seen_by(model, student, images), outputs)
            for model in self._beside(student)
        )

    def loss(self, student: "TimmEmbedder", inputs: Tensor, vectors: Tensor) -> Tensor:
        """Return the unweighted loss of ``vectors``, which are those of all ranks' ``inputs``."""
        targets = []
        with torch.no_grad():
            for model in self._beside(student):
                if student.replays:
                    features = model.after_prefix(inputs)
                else:
                    features = model.trunk(_seen_by(model, student, inputs))
                targets.append(joined_batch(model.embedder(features)))
        return self.criterion(vectors, ref_emb=targets)
