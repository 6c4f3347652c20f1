"""The two hooks around a model's ``forward`` that make it run as an ensemble."""

import warnings
from typing import Any

import torch
from torch import nn

from ensemble_plugins.classification.ensemble import members, taps, windows
from ensemble_plugins.classification.ensemble.head import EnsembleHead
from ensemble_plugins.classification.ensemble.reading import Reading
from ensemble_plugins.classification.ensemble.settings import Settings


def _before(model: Any, args: tuple[Any, ...]) -> None:
    head, request = model.ensemble, model.ensemble.request
    if model.training and torch.is_grad_enabled() and request is None and not head.warned:
        head.warned = True
        warnings.warn(
            "This ensemble is being trained WITHOUT its member and diversity losses, so it "
            "will be no better than a plain model. Take the loss from EnsembleTask(model), "
            "or start timm's script as `ensemble-plugins run train.py ...`.",
            stacklevel=1,
        )
    if request is not None or head.settings.why_not_foldable:
        head.check_classifier(model)
        for_loss = request is not None and request.for_loss
        head.reading = Reading(model, head.settings, head.branches, for_loss=for_loss)


def _after(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    head = model.ensemble
    request, reading = head.request, head.reading
    if head.settings.window_layer and (reading is None or reading.windows is None):
        windows.leave_uncut(model, head.settings, output)
    if reading is None:
        return output
    head.reading = None
    seen = reading.finish(output, args, kwargs, request.order if request else None)
    if request is None:
        return seen.logits
    answer = (seen.logits, seen.members)
    if request.for_loss:
        answer = head.terms(seen, reading.classifiers[0].weight)
    if request.wrapped:
        return members.by_image(answer, len(seen.logits))
    request.answer = answer
    return seen.logits


def attach(model: nn.Module, settings: Settings) -> None:
    like = next(model.parameters())
    try:
        head = EnsembleHead(model, settings)
        # The hooks are placed now, since torch.compile cannot do so within one graph.
        Reading(model, head.settings, head.branches, for_loss=True).close()
    except (AssertionError, RuntimeError, ValueError) as error:
        taps.remove_hooks(model)
        if isinstance(error, ValueError) or taps.is_timm_model(model):
            raise
        raise ValueError(
            f"these settings need a forward pass on a dummy image, on which "
            f"{taps.model_name(model)} fails ({error}): "
            'state its input with model.pretrained_cfg = {"input_size": (3, height, width)}'
        ) from error
    model.ensemble = head.to(like.device, like.dtype).train(model.training)
    model.register_forward_pre_hook(_before)
    model.register_forward_hook(_after, with_kwargs=True)
