"""Learning a teacher's similarities, as a pytorch-metric-learning loss."""

from collections.abc import Sequence
from typing import Any

import torch
from pytorch_metric_learning.utils.loss_and_miner_utils import convert_to_pairs
from torch import Tensor

from ensemble_plugins.core.checks import check_choice, check_weight
from ensemble_plugins.core.diversity import at_least_float32
from ensemble_plugins.core.similarity import (
    join_embeddings,
    relaxed_contrastive_terms,
    squared_similarity_errors,
)
from ensemble_plugins.retrieval.losses.base import CompositeLoss


class SimilarityDistillationLoss(CompositeLoss):
    """Knowledge distillation of a teacher's cosine similarities between the images of a batch.

    Call it as ``loss(embeddings, ref_emb=teacher_embeddings)``, with both made from the same
    images. The widths may differ, and the teacher gets no gradient. A list of teachers'
    embeddings teaches the mean of their cosines. Labels are not needed. The reducer sees one term
    for each ordered pair of different images, or for each pair that a miner chose.

    Args:
        objective: ``"squared"``, the squared error of each cosine, or ``"relaxed_contrastive"``,
            which pulls a pair together as strongly as the teacher finds it alike.
        sigma: for the relaxed contrastive loss, the bandwidth of the soft labels. A pair at the
            teacher's distance d counts as positive with the weight exp(-d² / ``sigma``).
    """

    def __init__(self, objective: str = "squared", sigma: float = 1.0, **kwargs: Any) -> None:
        check_choice("objective", objective, ("squared", "relaxed_contrastive"))
        check_weight("sigma", sigma)
        if not sigma:
            raise ValueError("sigma must be above 0, got 0")
        if "distance" in kwargs:
            raise ValueError("SimilarityDistillationLoss compares cosines: drop distance=")
        super().__init__(**kwargs)
        self.objective, self.sigma = objective, sigma

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor | None = None,
        indices_tuple: tuple[Tensor, ...] | None = None,
        ref_emb: Tensor | Sequence[Tensor] | None = None,
        ref_labels: Tensor | None = None,
    ) -> Any:
        teachers = [ref_emb] if isinstance(ref_emb, Tensor) else list(ref_emb or ())
        if not teachers or any(t.ndim != 2 or len(t) != len(embeddings) for t in teachers):
            raise ValueError(
                f"give the teacher's embeddings of the same {len(embeddings)} images as ref_emb=, "
                f"got the shapes {[tuple(teacher.shape) for teacher in teachers]}"
            )
        joined = join_embeddings([at_least_float32(teacher.detach()) for teacher in teachers])
        return super().forward(embeddings, labels, indices_tuple, joined, labels)

    def compute_loss(
        self, embeddings: Tensor, labels: Any, indices_tuple: Any, ref_emb: Tensor, ref_labels: Any
    ) -> dict[str, Any]:
        teacher = ref_emb.to(embeddings)
        if self.objective == "squared":
            terms = squared_similarity_errors(embeddings, teacher)
        else:
            terms = relaxed_contrastive_terms(embeddings, teacher, self.sigma)
        if indices_tuple is None:
            pairs = torch.where(~torch.eye(len(terms), dtype=torch.bool, device=terms.device))
        else:
            mined = convert_to_pairs(indices_tuple, labels)
            pairs = torch.cat(mined[::2]), torch.cat(mined[1::2])
        if not len(pairs[0]):
            return self.zero_losses()
        return {"loss": {"losses": terms[pairs], "indices": pairs, "reduction_type": "pos_pair"}}
