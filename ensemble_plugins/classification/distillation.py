"""Teaching one classifier what several know."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timm.task import ClassificationTask
from timm.utils import unwrap_model
from torch import Tensor, nn

from ensemble_plugins.core.averaging import check_classes
from ensemble_plugins.core.checks import check_count, check_weight
from ensemble_plugins.core.diversity import at_least_float32
from ensemble_plugins.core.objectives import distillation_loss


def _config(model: nn.Module) -> dict[str, Any]:
    return getattr(unwrap_model(model), "pretrained_cfg", {})


class Teachers(nn.Module):
    """Frozen classifiers, and the loss that pulls a student towards the mean of their logits.

    They are shown the student's own input, each in the normalisation of its ``pretrained_cfg``,
    and resized where ``sizes`` says so or the network takes only one size.
    """

    def __init__(
        self,
        student: nn.Module,
        teachers: Sequence[nn.Module],
        temperature: float = 4.0,
        label_weight: float = 0.0,
        sizes: Sequence[int | None] | None = None,
    ) -> None:
        super().__init__()
        check_count("the number of teachers", len(teachers))
        check_weight("temperature", temperature)
        check_weight("label_weight", label_weight)
        if temperature == 0 or label_weight > 1:
            raise ValueError("temperature must be above 0, and label_weight at most 1")
        names = ["the student", *(f"teacher {number}" for number in range(len(teachers)))]
        check_classes([_config(m).get("label_names") or () for m in (student, *teachers)], names)
        self.networks = nn.ModuleList(teachers).requires_grad_(False).eval()
        self.temperature, self.label_weight = temperature, label_weight
        self.student_config, self.sizes = _config(student), sizes or [None] * len(teachers)

    def train(self, mode: bool = True) -> "Teachers":
        return super().train(False)

    def _input(self, teacher: nn.Module, images: Tensor, side: int | None) -> Tensor:
        configs = self.student_config, _config(teacher)
        scales = [[config.get(key) for key in ("mean", "std")] for config in configs]
        if scales[0] != scales[1] and all(scales[0] + scales[1]):
            ours, theirs = (images.new_tensor(scale)[..., None, None] for scale in scales)
            images = (images * ours[1] + ours[0] - theirs[0]) / theirs[1]
        size = (side, side) if side else None
        if size is None and configs[1].get("fixed_input_size"):
            built_for = getattr(getattr(teacher, "patch_embed", None), "img_size", None)
            size = tuple(built_for or configs[1]["input_size"][1:])
        if size and size != images.shape[2:]:
            images = F.interpolate(images.float(), size, mode="bicubic", antialias=True).to(images)
        return images

    def forward(self, images: Tensor, logits: Tensor, label_loss: Tensor | None) -> Tensor:
        """Return the loss of the student's ``logits`` on ``images``."""
        with torch.no_grad():
            pairs = zip(self.networks, self.sizes, strict=True)
            answers = [at_least_float32(net(self._input(net, images, side))) for net, side in pairs]
        if odd := [answer.shape[1] for answer in answers if answer.shape != logits.shape]:
            raise ValueError(
                f"a teacher has {odd[0]} classes and the student {logits.shape[1]}: "
                "they must have the same classes, in the same order"
            )
        mean = torch.stack(answers).mean(0)
        loss = distillation_loss(at_least_float32(logits)[None], mean, self.temperature)
        if label_loss is None:
            return loss
        return (1 - self.label_weight) * loss + self.label_weight * label_loss


class DistillationTask(ClassificationTask):
    """timm's ``ClassificationTask``, with teachers. The result has ``loss`` and ``output``."""

    def __init__(self, student: nn.Module, teachers: Teachers, **options: Any) -> None:
        options.setdefault("device", next(student.parameters()).device)
        super().__init__(student, **options)
        self.teachers = teachers.to(options["device"])

    def forward(self, input: Tensor, target: Tensor | None = None) -> dict[str, Tensor]:
        logits, label_loss = self.trainable_module(input), None
        if target is not None and self.teachers.label_weight:
            label_loss = self.criterion(logits, target)
        return {"loss": self.teachers(input, logits, label_loss), "output": logits}


def distil(
    student: nn.Module,
    teachers: Sequence[nn.Module],
    *,
    temperature: float = 4.0,
    label_weight: float = 0.0,
    **options: Any,
) -> DistillationTask:
    """Return a timm task that trains ``student`` on the teachers' mean logits.

    Args:
        student: the model to train. The average of the teachers is a good start.
        teachers: classifiers of any architecture with the student's classes. They are copied.
        temperature: softens both sides. At 1, teachers say little more than the labels do.
        label_weight: the share of the loss that comes from the labels. At 0 none are needed.
        **options: those of timm's ``ClassificationTask``, such as ``criterion``.
    """
    copies = [copy.deepcopy(unwrap_model(teacher)) for teacher in teachers]
    return DistillationTask(
        student, Teachers(student, copies, temperature, label_weight), **options
    )
