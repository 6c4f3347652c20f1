"""Makes timm's ``train.py`` use our task.

The script takes its loss from ``timm.task.ClassificationTask`` and has no hook to change that,
so the name is rebound before the script imports it.
"""

from typing import Any

import timm.task
from timm.task.classification import ClassificationTask, MultiLabelClassificationTask
from torch import nn

from ensemble_plugins.classification.ensemble.head import is_ensemble
from ensemble_plugins.classification.ensemble.task import EnsembleTask


class MultiLabelEnsembleTask(EnsembleTask, MultiLabelClassificationTask):
    """Our training step, with the stock task's criterion and evaluator."""


def _dispatching(stock: type, ours: type) -> type:
    def create(cls: type, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (ours if is_ensemble(model) else stock)(model, *args, **kwargs)

    return type(stock.__name__, (stock,), {"__new__": create})


def substitute_tasks() -> None:
    """From now on timm's classification tasks are ours for an ensemble, and stock otherwise."""
    timm.task.ClassificationTask = _dispatching(ClassificationTask, EnsembleTask)
    timm.task.MultiLabelClassificationTask = _dispatching(
        MultiLabelClassificationTask, MultiLabelEnsembleTask
    )
