"""Giving a new classifier a sound start, and fitting one in closed form."""

import math
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ensemble_plugins.classification.ensemble import taps
from ensemble_plugins.classification.ensemble.head import head_of, is_ensemble, unwrap
from ensemble_plugins.core.averaging import measure_statistics
from ensemble_plugins.core.batches import labelled_batches
from ensemble_plugins.core.diversity import at_least_float32
from ensemble_plugins.core.objectives import as_rows, is_labelled
from ensemble_plugins.core.partition import split_sizes
from ensemble_plugins.core.ranks import gather_batch
from ensemble_plugins.core.ridge import fit_classifier

Batches = Iterable[Sequence[Any]]
_DEVIATION = 0.01
_IMAGES_FOR_STATISTICS = 512
MOST_IMAGES = 2048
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


def _with_statistics(model: nn.Module, batches: Batches) -> Batches:
    """Measure the batch norms that are in training mode on the first batches, and yield them all.

    Training will normalise by its batches. A probe that was fitted under the statistics of other
    images is confidently wrong there, and its first gradients spoil the network.
    """
    device, batches = next(model.parameters()).device, iter(batches)
    first: list[Sequence[Any]] = []
    while sum(len(batch[0]) for batch in first) < _IMAGES_FOR_STATISTICS:
        if (batch := next(batches, None)) is None:
            break
        first.append(batch)
    if usable := [images for images, *_ in first if len(images) > 1]:
        measure_statistics(model, usable, lambda images: model(images.to(device)), as_set=True)
    return chain(first, batches)


def _hidden(model: nn.Module, batches: Batches) -> tuple[list[Tensor], Tensor]:
    """Return the input of each classifier layer, and sparse targets, for the labelled images."""
    layers: list[Any] = taps.classifier_layers(model)
    classes, like, rows, count = len(layers[0].weight), layers[0].weight, [], 0
    teachers = head_of(model).teachers if is_ensemble(model) else None
    for images, targets, sample_ids in batches:
        if teachers and teachers.committee and not is_labelled(targets).all():
            targets = teachers.targets(images.to(like.device), targets, sample_ids)[1]
        with taps.trial_run(model), closing(taps.Taps()) as opened:
            records = [opened.open(taps.INPUTS, layer, "classifier") for layer in layers]
            model(images.to(like.device))
        last = isinstance(layers[0], nn.Linear)
        hidden = [taps.channels_first(r.read()[-1], channels_last=last).mean(2) for r in records]
        targets = targets.to(like.device)
        known = gather_batch(is_labelled(targets)).cpu()
        targets = gather_batch(as_rows(targets, classes)).cpu()[known]
        hidden = [gather_batch(at_least_float32(part)).cpu()[known] for part in hidden]
        rows.append([*hidden, targets.to_sparse()])
        if (count := count + len(known)) >= max(MOST_IMAGES, 8 * classes):
            break
    if not rows:
        raise ValueError("a linear probe needs batches of images and labels, and got none")
    *hidden, targets = map(torch.cat, zip(*rows, strict=True))
    return hidden, targets


def _dropout(model: nn.Module) -> float:
    """Return the rate of the dropout before the classifier, which timm keeps in three places."""
    layers = (taps.own_layer(model, name) for name in ("head.drop", "head_drop"))
    return max(getattr(model, "drop_rate", 0.0), *(getattr(layer, "p", 0.0) for layer in layers))


@torch.no_grad()
def linear_probe(
    model: nn.Module, batches: Iterable[Any], *, multi_label: bool | None = None
) -> None:
    """Fit the last layer to the model's present features, by ridge regression, in place.

    Before fine-tuning, this keeps a random classifier's gradients from spoiling the pretrained
    features. It is the first half of linear probing and fine-tuning (LP-FT). Batch norms that are
    in training mode first get the statistics of these images.

    Args:
        model: a timm classifier, wrapped or not. The fit allows for its members, and for its
            ``drop_rate``.
        batches: a data set or a loader of normalised images and labels, in random order. Images
            labelled -1 are left out, unless the model has fitted teachers to label them. Under
            DDP every rank must call this, with batches of equal size.
        multi_label: whether the logits go through a sigmoid, and not a softmax. By default they
            do if the labels are rows, and some row does not sum to 1.
    """
    model = unwrap(model)
    head = head_of(model) if is_ensemble(model) else None
    hidden, targets = _hidden(model, _with_statistics(model, labelled_batches(batches)))
    if len(targets) < 2:
        raise ValueError("a linear probe needs at least two labelled images")
    if multi_label is None:
        multi_label = bool(((targets.sum(1).to_dense() - 1).abs() > 0.01).any())
    shares = head.settings.member_shares if head and not head.branches else [1]
    kept = max(1 - _dropout(model), 0.01)
    if head and head.settings.redraw:
        shares, kept = [1], kept / len(shares)
    for number, features in enumerate(hidden):
        with torch.autocast("cpu", enabled=False):
            members = features.split(list(split_sizes(features.shape[1], shares)), dim=1)
            weight, bias = fit_classifier(members, targets, kept=kept, multi_label=multi_label)
        for branch in (model, *(head.branches if head else ())):
            layer = taps.classifier_layers(branch)[number]
            layer.weight.copy_(weight.view_as(layer.weight))
            if layer.bias is not None:
                layer.bias.copy_(bias)
