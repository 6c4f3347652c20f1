"""Several frozen networks, each shown the student's images in its own normalisation and size."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from ensemble_plugins.core.checks import MAX_MEMBERS, check_count
from ensemble_plugins.core.sizes import Size, check_size
from ensemble_plugins.teachers.loading import LARGEST_SIDE, Source, load_teacher

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class Teachers(nn.Module):
    """Frozen networks of any architecture, for knowledge distillation.

    Calling it on a batch of images returns a list with each teacher's vectors, ``(batch, width)``.
    The networks follow the images' device. They are not children of this module, so they stay out
    of every state dict, optimiser and EMA copy.

    Args:
        teachers: timm names, which may start with ``hf-hub:`` or ``local-dir:``, checkpoints,
            folders of an export or of timm's ``save_for_hf``, or modules. Modules are copied.
        normalisation: the ``mean`` and ``std`` of the images that it will be given, such as the
            student's ``pretrained_cfg``. The default is ImageNet's.
        size: the largest input size, in pixels, for a teacher that is given by its timm name.
    """

    def __init__(
        self,
        teachers: Source | Sequence[Source],
        normalisation: Mapping[str, Any] = IMAGENET,
        size: Size = LARGEST_SIDE,
    ) -> None:
        super().__init__()
        one = isinstance(teachers, str | os.PathLike) or not isinstance(teachers, Sequence)
        sources: Any = [teachers] if one else teachers
        check_count("the number of teachers", len(sources), MAX_MEMBERS)
        check_size("the teachers' size", size)
        self.teachers = [load_teacher(source, size) for source in sources]
        self.normalisation = normalisation

    def __deepcopy__(self, memo: dict[int, object]) -> "Teachers":
        return self

    @cached_property
    def widths(self) -> list[int]:
        """The width of each teacher's vectors."""
        return [teacher.width for teacher in self.teachers]

    def forward(self, images: Tensor) -> list[Tensor]:
        return [each.vectors(each.adapt(images, self.normalisation)) for each in self.teachers]

    def outputs(self, images: Tensor) -> list[Tensor]:
        """Return what each network itself returns, such as a classifier's logits."""
        return [each.outputs(each.adapt(images, self.normalisation)) for each in self.teachers]
