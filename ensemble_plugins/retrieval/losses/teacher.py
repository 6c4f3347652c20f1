"""Learning from frozen networks, as a pytorch-metric-learning loss."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ensemble_plugins.core.checks import MAX_MEMBERS, check_count, check_counts, check_weight
from ensemble_plugins.core.diversity import at_least_float32
from ensemble_plugins.core.similarity import join_embeddings, neighbour_loss
from ensemble_plugins.retrieval.losses.base import CompositeLoss, reduced
from ensemble_plugins.teachers.fade import Fade
from ensemble_plugins.teachers.projections import Projections, teacher_loss


class TeacherLoss(CompositeLoss):
    """Knowledge distillation of the teachers' vectors, and of their similarities within a batch.

    Call it as ``loss(embeddings, ref_emb=teachers(images))``, with the sample ids too if the
    teachers are fitted. Labels are not needed. It has one projection for each teacher, so give
    ``loss.parameters()`` to an optimiser. With no teacher left after a fit, it is 0.

    Args:
        embedding_size: the width of the student's embedding.
        teacher_sizes: the width of each teacher's vectors, which is ``Teachers.widths``.
        similarity_weight: the weight of the loss on each image's neighbours in the batch.
        steps: the number of batches over which the loss falls to 0. Give about 80% of your
            training's. By default it stays constant, which hurts if a teacher is weak.
        **kwargs: those of PML's losses, such as ``reducer``.
    """

    def __init__(
        self,
        embedding_size: int,
        teacher_sizes: Sequence[int],
        similarity_weight: float = 1.0,
        steps: float | None = None,
        **kwargs: Any,
    ) -> None:
        check_count("embedding_size", embedding_size)
        check_weight("similarity_weight", similarity_weight)
        super().__init__(**kwargs)
        if steps is not None:
            check_weight("steps", steps)
        is_empty = isinstance(teacher_sizes, Sequence) and not teacher_sizes
        self.sizes = () if is_empty else check_counts("teacher_sizes", teacher_sizes, MAX_MEMBERS)
        self.fade = Fade(steps)
        self.projections = Projections(embedding_size, self.sizes)
        self.similarity_weight = similarity_weight
        self._teachers: list[Callable[[Tensor], Sequence[Tensor]]] = []  # a list is no submodule
        self._images: Tensor | None = None

    def watch(self, trunk: nn.Module, teachers: Callable[[Tensor], Sequence[Tensor]]) -> Self:
        """Run ``teachers`` on the trunk's last images, for a trainer that passes no ``ref_emb``."""
        self._teachers = [teachers]
        trunk.register_forward_pre_hook(self._keep_images)
        return self

    def _keep_images(self, trunk: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._images = inputs[0].detach()

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor | None = None,
        indices_tuple: tuple[Tensor, ...] | None = None,
        ref_emb: Tensor | Sequence[Tensor] | None = None,
        ref_labels: Tensor | None = None,
    ) -> Any:
        strength = self.fade.take_step(self.training and torch.is_grad_enabled())
        if not (strength and self.sizes):  # DDP needs a gradient for every weight
            return 0 * sum((each.sum() for each in self.parameters()), embeddings.float().sum())
        if ref_emb is None and self._images is not None:
            ref_emb = self._teachers[0](self._images)
        vectors = [ref_emb] if isinstance(ref_emb, Tensor) else list(ref_emb or ())
        wanted = [(len(embeddings), size) for size in self.sizes]
        if [tuple(each.shape) for each in vectors] != wanted:
            raise ValueError(f"give the teachers' vectors, of the shapes {wanted}, as ref_emb=")
        targets = torch.cat([at_least_float32(each.detach()) for each in vectors], dim=1)
        return strength * super().forward(embeddings, None, None, targets.to(embeddings.device))

    def compute_loss(
        self, embeddings: Tensor, labels: Any, indices_tuple: Any, ref_emb: Tensor, ref_labels: Any
    ) -> dict[str, Any]:
        vectors = (ref_emb - ref_emb.mean(0)).split(list(self.sizes), dim=1)
        loss = teacher_loss(self.projections(embeddings), vectors)
        neighbours = neighbour_loss(embeddings, join_embeddings(vectors).to(embeddings))
        return {"loss": reduced(loss + self.similarity_weight * neighbours)}
