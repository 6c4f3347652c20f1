"""The rival to our teachers: timm's own distillation tasks, inside the baseline's recipe."""

from typing import Any

import timm
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from timm.task import FeatureDistillationTask, LogitDistillationTask

from ensemble_plugins.classification import linear_probe

_TEMPERATURE = 4.0  # as in timm's train.py, whose two losses also weigh the same


@HOOKS.register_module()
class TimmDistillationHook(Hook):
    """Gives a ``TimmClassifier`` the loss of timm's task, by ``"logit"`` or ``"feature"``."""

    def __init__(self, kind: str, teacher: str = "vit_small_patch14_dinov2.lvd142m") -> None:
        self.kind, self.teacher = kind, teacher

    def before_train(self, runner: Runner) -> None:
        model, dataset = runner.plain_model, runner.train_dataloader.dataset
        student, device = model.network, next(model.parameters()).device
        settings = {"num_classes": student.num_classes, "img_size": dataset.size}
        teacher = timm.create_model(self.teacher, pretrained=True, **settings).to(device).eval()
        task: Any
        if self.kind == "logit":  # the teacher needs a head, and gets the one that ours get
            chunks = torch.arange(len(dataset)).split(32)
            batches = (
                (
                    model.data_preprocessor.scale(
                        torch.stack([*dataset.unaugmented(rows.tolist())])
                    ),
                    torch.tensor(dataset.labels)[rows],
                )
                for rows in chunks
            )
            with runner.optim_wrapper.optim_context(model):
                linear_probe(teacher, batches)
            task = LogitDistillationTask(
                student, teacher, model.criterion, temperature=_TEMPERATURE, device=device
            )
        else:
            task = FeatureDistillationTask(student, teacher, model.criterion, device=device)
            new_layers = max(runner.optim_wrapper.optimizer.param_groups, key=lambda g: g["lr"])
            new_layers["params"] += [*task.trainable_module.projection.to(device).parameters()]
        model._losses = lambda images, samples: {"loss": task(images, samples["label"])["loss"]}
