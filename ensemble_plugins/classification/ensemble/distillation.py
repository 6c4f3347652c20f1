"""Teaching one classifier what several know."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from timm.task import ClassificationTask
from timm.utils import unwrap_model
from torch import Tensor, nn

from ensemble_plugins.core.averaging import check_classes
from ensemble_plugins.core.checks import check_weight
from ensemble_plugins.core.diversity import at_least_float32
from ensemble_plugins.core.multi_label import as_two_classes
from ensemble_plugins.core.objectives import distillation_loss
from ensemble_plugins.core.sizes import Size
from ensemble_plugins.teachers.frozen import Teachers
from ensemble_plugins.teachers.loading import module_teacher


def _config(model: nn.Module) -> dict[str, Any]:
    return getattr(unwrap_model(model), "pretrained_cfg", {})


class LogitDistillation:
    """The loss that pulls a student towards the mean of several classifiers' logits."""

    def __init__(
        self,
        student: nn.Module,
        teachers: Sequence[nn.Module],
        temperature: float = 4.0,
        label_weight: float = 0.0,
        sizes: Sequence[Size | None] | None = None,
        multi_label: bool = False,
    ) -> None:
        check_weight("temperature", temperature)
        check_weight("label_weight", label_weight)
        if temperature == 0 or label_weight > 1:
            raise ValueError("temperature must be above 0, and label_weight at most 1")
        names = ["the student", *(f"teacher {number}" for number in range(len(teachers)))]
        check_classes([_config(m).get("label_names") or () for m in (student, *teachers)], names)
        pairs = zip(teachers, sizes or [None] * len(teachers), strict=True)
        self.teachers = Teachers(
            [module_teacher(net, side=side) for net, side in pairs], _config(student)
        )
        self.temperature, self.label_weight = temperature, label_weight
        self.multi_label = multi_label

    def __call__(self, images: Tensor, logits: Tensor, label_loss: Tensor | None) -> Tensor:
        """Return the loss of the student's ``logits`` on ``images``."""
        answers = self.teachers.outputs(images)
        if odd := [answer.shape[1] for answer in answers if answer.shape != logits.shape]:
            raise ValueError(
                f"a teacher has {odd[0]} classes and the student {logits.shape[1]}: "
                "they must have the same classes, in the same order"
            )
        mean, logits = torch.stack(answers).mean(0), at_least_float32(logits)
        if self.multi_label:  # summed over the labels, as their own loss is
            pairs = as_two_classes(logits)[None], as_two_classes(mean)
            loss = logits.shape[1] * distillation_loss(*pairs, self.temperature)
        else:
            loss = distillation_loss(logits[None], mean, self.temperature)
        if label_loss is None:
            return loss
        return (1 - self.label_weight) * loss + self.label_weight * label_loss


class DistillationTask(ClassificationTask):
    """timm's ``ClassificationTask``, with teachers. The result has ``loss`` and ``output``."""

    def __init__(
        self,
        student: nn.Module,
        teachers: Sequence[nn.Module],
        temperature: float = 4.0,
        label_weight: float = 0.0,
        **options: Any,
    ) -> None:
        options.setdefault("device", next(student.parameters()).device)
        super().__init__(student, **options)
        copies = [copy.deepcopy(unwrap_model(teacher)) for teacher in teachers]
        self.distillation = LogitDistillation(student, copies, temperature, label_weight)

    def forward(self, input: Tensor, target: Tensor | None = None) -> dict[str, Tensor]:
        logits, label_loss = self.trainable_module(input), None
        if target is not None and self.distillation.label_weight:
            label_loss = self.criterion(logits, target)
        return {"loss": self.distillation(input, logits, label_loss), "output": logits}
