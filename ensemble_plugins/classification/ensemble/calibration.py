"""Temperature scaling, folded into a classifier's last layer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ensemble_plugins.classification.ensemble import taps
from ensemble_plugins.classification.ensemble.head import (
    head_of,
    is_ensemble,
    member_outputs,
    unwrap,
)
from ensemble_plugins.core.batches import labelled_batches
from ensemble_plugins.core.calibration import fit_temperature
from ensemble_plugins.core.checks import check_weight
from ensemble_plugins.core.modes import evaluating
from ensemble_plugins.core.multi_label import as_single_label
from ensemble_plugins.core.objectives import is_labelled
from ensemble_plugins.core.ranks import from_all_ranks


def _logit_layers(network: Any) -> set[nn.Module]:
    """Return the layers whose outputs add up to the logits. VOLO's include its ``aux_head``."""
    names = getattr(network, "pretrained_cfg", {}).get("classifier") or ()
    names = [names] if isinstance(names, str) else names
    named = (taps.own_layer(network, name) for name in names)
    return {*taps.classifier_layers(network), *(m for m in named if isinstance(m, nn.Linear))}


def _divide_logits(model: Any, temperature: float, images: Tensor) -> None:
    def logits() -> Tensor:
        return member_outputs(model, images).members if is_ensemble(model) else model(images)

    expected = logits() / temperature
    branches = [model, *(head_of(model).branches if is_ensemble(model) else ())]
    weights = {p: p.clone() for b in branches for m in _logit_layers(b) for p in m.parameters()}
    for weight in weights:
        weight.div_(temperature)
    if (logits() - expected).abs().max() > 1e-3 * expected.abs().max():
        for weight, before in weights.items():
            weight.copy_(before)
        raise ValueError(
            f"the logits of {taps.model_name(model)} are not linear in its classifier, so it "
            "cannot hold a temperature: do without (in a config, calibrate=False)"
        )


@torch.no_grad()
def calibrate(
    model: nn.Module, batches: Iterable[Any], *, temperature: float | None = None
) -> float:
    """Divide the last layer by the temperature that fits held-out images best, and return that.

    The model's confidence then matches how often it is right. Its answers and its cost stay.

    Args:
        model: a classifier, folded or not, which is changed in place.
        batches: a data set or a loader of images that did not train, and their labels. Rows of 0
            and 1 mean several labels an image. Under DDP every rank must call this.
        temperature: one to apply in place of a fit. The first image then only checks the result.
    """
    model, rows, first = unwrap(model), [], None
    device = next(model.parameters()).device
    with evaluating(model), torch.autocast(device.type, enabled=False):
        for images, labels, _ in labelled_batches(batches):
            first = images[:1].to(device) if first is None else first
            if temperature is not None:
                break
            known = is_labelled(labels).cpu()
            rows.append((model(images.to(device)).float().cpu()[known], labels.cpu()[known]))
        rows = (
            [] if temperature else [r for part in from_all_ranks(rows) for r in part if len(r[0])]
        )
        if rows:
            logits, labels = map(torch.cat, zip(*rows, strict=True))
            temperature = fit_temperature(*as_single_label(logits, labels))
        if first is None or not temperature:
            raise ValueError("calibrating needs labelled images, or a temperature above 0")
        check_weight("temperature", temperature)
        _divide_logits(model, temperature, first)
    return temperature
