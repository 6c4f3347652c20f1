"""Giving a new classifier a sound start, and fitting one in closed form."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ensemble_plugins.classification.ensemble import taps
from ensemble_plugins.classification.ensemble.head import head_of, is_ensemble, unwrap
from ensemble_plugins.core.diversity import at_least_float32
from ensemble_plugins.core.partition import split_sizes
from ensemble_plugins.core.ranks import joined_batch
from ensemble_plugins.core.ridge import fit_members

_DEVIATION = 0.01
MOST_IMAGES = 8192
"""A linear probe reads no more than these, or eight for each class."""


@torch.no_grad()
def soften_new_classifier(model: nn.Module) -> None:
    """Scale down a classifier that is still as timm draws it for MobileNet and EfficientNet.

    Those start uniform in ±1/√classes whatever their input's width, which gives huge logits with
    few classes, and each member multiplies them again. Any training moves the bias off zero.
    """
    for layer in taps.classifier_layers(model):
        classes, width = layer.weight.shape[:2]
        if layer.weight.is_meta or layer.bias is None or layer.bias.any() or width < 3 * classes:
            continue
        largest, deviation = layer.weight.abs().max(), layer.weight.std()
        if 0.95 < largest * math.sqrt(classes) < 1.01 and largest < 2 * deviation:
            layer.weight.mul_(_DEVIATION / deviation)


def _hidden(model: nn.Module, batches: Iterable[Sequence[Tensor]]) -> tuple[list[Tensor], Tensor]:
    """Return the input of each classifier layer, and the targets, for the labelled images."""
    layers: list[Any] = taps.classifier_layers(model)
    classes, like, rows, count = len(layers[0].weight), layers[0].weight, [], 0
    for images, targets, *_ in batches:
        with taps.trial_run(model), closing(taps.Taps()) as opened:
            records = [opened.open(taps.INPUTS, layer, "classifier") for layer in layers]
            model(images.to(like.device))
        last = isinstance(layers[0], nn.Linear)
        hidden = [taps.channels_first(r.read()[-1], channels_last=last).mean(2) for r in records]
        targets = targets.to(like.device)
        if targets.ndim == 1:  # a label of -1 becomes a row of zeros
            targets = F.one_hot(targets + 1, classes + 1)[:, 1:]
        rows.append([joined_batch(at_least_float32(part)).cpu() for part in (*hidden, targets)])
        if (count := count + len(rows[-1][0])) >= max(MOST_IMAGES, 8 * classes):
            break
    if not rows:
        raise ValueError("a linear probe needs batches of images and labels, and got none")
    *hidden, targets = map(torch.cat, zip(*rows, strict=True))
    return [part[targets.any(1)] for part in hidden], targets[targets.any(1)]


@torch.no_grad()
def linear_probe(model: nn.Module, batches: Iterable[Sequence[Tensor]]) -> None:
    """Fit the last layer to the model's present features, by ridge regression, in place.

    Before fine-tuning, this keeps a random classifier's gradients from spoiling the pretrained
    features. It is the first half of linear probing and fine-tuning (LP-FT).

    Args:
        model: a timm classifier, wrapped or not. Each member is fitted on its own features.
        batches: pairs of normalised images and labels, in random order. Images labelled -1 are
            left out. Under DDP every rank must call this, with batches of equal size.
    """
    model = unwrap(model)
    head = head_of(model) if is_ensemble(model) else None
    hidden, targets = _hidden(model, batches)
    if len(targets) < 2:
        raise ValueError("a linear probe needs at least two labelled images")
    shares = head.settings.member_shares if head and not head.branches else [1]
    for number, features in enumerate(hidden):
        with torch.autocast("cpu", enabled=False):
            members = features.split(list(split_sizes(features.shape[1], shares)), dim=1)
            weight = fit_members(list(members), targets)
        for branch in (model, *(head.branches if head else ())):
            layer = taps.classifier_layers(branch)[number]
            layer.weight.copy_(weight.view_as(layer.weight))
            if layer.bias is not None:
                layer.bias.zero_()
