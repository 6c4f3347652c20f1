"""Makes timm's ``train.py`` use our task, our mixup and the linear probe.

The script has no hook for its loss or for its loader, so those names are rebound before the
script imports them.
"""

from typing import Any

import timm.data
import timm.task
from timm.data.loader import create_loader
from timm.task.classification import ClassificationTask, MultiLabelClassificationTask
from torch import nn

from ensemble_plugins.classification.ensemble.classifier_start import linear_probe
from ensemble_plugins.classification.ensemble.head import head_of, is_ensemble
from ensemble_plugins.classification.ensemble.task import EnsembleTask
from ensemble_plugins.classification.host.mixup import Mixup

_UNMIXED = {"no_aug": True, "collate_fn": None, "re_prob": 0.0, "persistent_workers": False}


class MultiLabelEnsembleTask(EnsembleTask, MultiLabelClassificationTask):
    """Our training step, with the stock task's criterion and evaluator."""


class _Script:
    """The script makes its training loader, then its task, and then resumes any checkpoint."""

    def __init__(self) -> None:
        self.training: tuple[Any, dict[str, Any]] | None = None

    def create_loader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("is_training") and not args:
            self.training = dataset, kwargs
        return create_loader(dataset, *args, **kwargs)

    def probe(self, model: nn.Module, multi_label: bool) -> None:
        if self.training is None or self.training[1].get("num_aug_splits"):
            raise ValueError("linear_probe=True needs timm's create_loader, without --aug-splits")
        (dataset, kwargs), head = self.training, head_of(model)
        augmenting = dataset.transform  # which each new loader replaces
        try:
            linear_probe(
                model, create_loader(dataset, **kwargs | _UNMIXED), multi_label=multi_label
            )
        finally:
            dataset.transform, head.awaits_probe = augmenting, False

    def task(self, stock: Any, ours: type) -> type:
        def create(cls: type, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if is_ensemble(model) and head_of(model).awaits_probe:
                self.probe(model, stock.multi_label)
            return (ours if is_ensemble(model) else stock)(model, *args, **kwargs)

        return type(stock.__name__, (stock,), {"__new__": create})


def substitute_tasks() -> None:
    """From now on timm's classification tasks are ours for an ensemble, and stock otherwise."""
    script = _Script()
    timm.data.create_loader, timm.data.Mixup = script.create_loader, Mixup
    timm.task.ClassificationTask = script.task(ClassificationTask, EnsembleTask)
    timm.task.MultiLabelClassificationTask = script.task(
        MultiLabelClassificationTask, MultiLabelEnsembleTask
    )
