"""From a stock timm model to an ensemble, and back."""

import copy
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from ensemble_plugins.classification.ensemble import taps
from ensemble_plugins.classification.ensemble.classifier_start import soften_new_classifier
from ensemble_plugins.classification.ensemble.head import (
    head_of,
    is_ensemble,
    member_outputs,
    unwrap,
)
from ensemble_plugins.classification.ensemble.passes import attach
from ensemble_plugins.classification.ensemble.settings import KEYWORDS, Settings

Model = TypeVar("Model", bound=nn.Module)


def wrap(model: Model, members: int | Literal["auto"] = "auto", **settings: Any) -> Model:
    """Make a classifier an ensemble, in place, and return it.

    It may be any timm classifier, or another model that returns the output of its last
    ``nn.Linear``, such as torchvision's or an ``nn.Sequential``.
    A trained model's output does not change, unless it becomes a TreeNet or averages
    probabilities. An untrained classifier with very large initial weights is scaled down.

    Args:
        model: the classifier.
        members: how many members share the last hidden layer. ``"auto"`` gives each about 64
            channels, which are drawn anew at each training step. A number fixes the channels,
            unless you pass ``redraw=True``.
        **settings: the other fields of :class:`Settings`.
    """
    if unknown := sorted(settings.keys() - KEYWORDS):
        raise TypeError(f"unknown option {unknown[0]!r}: choose from {', '.join(KEYWORDS)}")
    if is_ensemble(model):
        raise ValueError("the model is already an ensemble: fold it before wrapping it again")
    checked = Settings(members=members, **settings)
    soften_new_classifier(model)
    attach(model, checked)
    return model


def _as_stock(model: nn.Module) -> nn.Module:
    taps.remove_hooks(model)
    for keyword in (*KEYWORDS, "linear_probe"):  # which timm's Hub export would replay
        getattr(model, "_model_args", {}).pop(keyword, None)
    return model


@torch.no_grad()
def _check_branch(model: nn.Module, index: int, branch: nn.Module) -> None:
    """A weight of the branch's own may also feed a shared layer, which never saw its values."""
    with taps.trial_run(model, branch) as images:
        expected, actual = member_outputs(model, images).members[index], branch(images)
    if not torch.allclose(actual.to(expected), expected, 1e-4, 1e-4, equal_nan=True):
        raise ValueError(
            f"branch {index} is no network of its own, since weights on both sides of "
            f"{head_of(model).settings.branch_after!r} are used together: take branch 0, or "
            "branch after a whole block"
        )


def extract_branch(model: nn.Module, index: int = 0) -> nn.Module:
    """Return a copy of one branch of a TreeNet as a stock timm model.

    Args:
        model: the TreeNet.
        index: the branch, from 0.
    """
    head = head_of(model)
    if not 0 <= index <= len(head.branches):
        raise ValueError(f"index must be from 0 to {len(head.branches)}, got {index}")
    if index:
        branch = _as_stock(head.branches.standalone(unwrap(model), index - 1))
        if head.branches.shared_layers:
            _check_branch(unwrap(model), index, branch)
        return branch
    stock = copy.deepcopy(unwrap(model), {id(head): None})
    # PEFT's model may have been put around the ensemble, and passes on its attributes.
    del next(module for module in stock.modules() if "ensemble" in module._modules).ensemble
    return _as_stock(stock)


def fold(model: nn.Module) -> nn.Module:
    """Return a copy of the ensemble as the stock timm class, with the same output.

    Args:
        model: an ensemble, which may be inside DDP or compiled. It is not changed.
    """
    if reason := head_of(model).settings.why_not_foldable:
        raise ValueError(reason)
    return extract_branch(model)
