"""What a committee of teachers says about each training image."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ensemble_plugins.teachers.committee import Committee
from ensemble_plugins.teachers.teacher import Teacher


@dataclass
class Lessons:
    committee: Committee
    rows: dict[str, int]
    """Each image's row in ``vectors``, by its path."""
    vectors: list[Tensor]
    """One tensor for each teacher, from its one pass over the whole images."""
    unlabelled: list[Path]
    live: Sequence[Teacher] = ()
    """If given, these run on each batch in place of the stored vectors."""
    strength: float = 1.0
    """The factor on the loss of their vectors at the present step."""

    def __deepcopy__(self, memo: dict[int, object]) -> "Lessons":
        return self  # a moving average of the student needs none of its own

    def stored(self, paths: Sequence[str], device: torch.device) -> list[Tensor]:
        rows = torch.tensor([self.rows[path] for path in paths])
        return [each[rows].to(device, non_blocking=True) for each in self.vectors]

    @torch.no_grad()
    def for_batch(
        self, images: Tensor, paths: Sequence[str], normalisation: dict
    ) -> tuple[Tensor, Tensor]:
        """Return the committee's vector and its class probabilities for each image."""
        if self.committee.weights.device != images.device:
            self.committee = self.committee.to(images.device)
        pairs = zip(self.live, self.committee.heads, strict=False)
        vectors = [
            teacher.vectors(teacher.adapt(images, normalisation), with_logits=bool(head.own))
            for teacher, head in pairs
        ] or self.stored(paths, images.device)
        with torch.autocast(images.device.type, enabled=False):
            return self.committee.targets(vectors), self.committee.probabilities(vectors)
