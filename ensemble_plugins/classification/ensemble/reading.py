"""Following one forward pass of a model, to learn what each member computed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ensemble_plugins.classification.ensemble import checkpointing, members, taps
from ensemble_plugins.classification.ensemble.branches import Branches, Replay
from ensemble_plugins.classification.ensemble.settings import Settings
from ensemble_plugins.classification.ensemble.windows import Windows
from ensemble_plugins.core.diversity import at_least_float32

_CONFIRMED = "_ensemble_classifier_confirmed"  # `fold` removes what has this prefix


class Seen(NamedTuple):
    logits: Tensor
    members: Tensor
    windows: Tensor | None
    hidden: Tensor
    """The input of the model's own classifier, ``(batch, width, positions)``."""
    layers: list[list[Tensor]]
    """Each member's part of the last layer, then of the earlier layers that were asked for."""


class Reading:
    """Made before the model's ``forward``, and finished after it.

    Layers are looked up anew each time, so they may have been replaced or replicated since.
    ``for_loss`` also reads the earlier layers, and in training cuts the windows.
    """

    def __init__(
        self, model: nn.Module, settings: Settings, branches: Branches, *, for_loss: bool
    ) -> None:
        self.settings, self.branches = settings, branches
        self.channels_last = taps.is_channels_last(model)
        self.classifiers = taps.classifier_layers(model)
        for branch in branches:
            checkpointing.copy_switches(model, branch)
        reads_inside = branches.shared_layers or settings.earlier_layers or settings.window_layer
        self.taps = taps.Taps(checkpointed=bool(reads_inside) and checkpointing.is_on(model))

        self.shared = branches.tap(model, self.taps)
        classifiers = self.classifiers + [taps.classifier_layers(b)[0] for b in branches]
        self.hidden = [self.taps.open(taps.INPUTS, layer, "classifier") for layer in classifiers]
        self.layers = [self._tap(model, name) for name in settings.earlier_layers if for_loss]
        # Another model's classifier is only a guess, until a pass shows that it gives the output.
        self.model, self.guessed = model, None
        if not taps.is_timm_model(model) and not vars(model).get(_CONFIRMED):
            self.guessed = self.taps.open(taps.OUTPUTS, self.classifiers[0], "classifier")
        self.windows = None
        if settings.window_layer and for_loss and model.training:
            self.windows = Windows(model, settings, self.taps)
            self.windows.open()

    def _tap(self, model: nn.Module, name: str) -> list[taps.Record]:
        """Tap the layer in each branch, or once if it is shared."""
        records = [self.taps.outputs(model, name)]
        for branch in self.branches:
            layer = taps.own_layer(branch, name)
            if layer is not None and not isinstance(layer, Replay):
                records.append(self.taps.outputs(branch, name))
        return records

    def _confirm_classifier(self, output: Tensor) -> None:
        if self.guessed is None:
            return
        last = self.guessed.values[-1:]
        same_shape = bool(last) and output.ndim == 2 and last[0].shape == output.shape
        if not (same_shape and torch.allclose(last[0].to(output), output, 0, 0, equal_nan=True)):
            raise ValueError(
                f"{taps.model_name(self.model)} must return the output of its last nn.Linear, "
                "shaped (batch, classes): move any softmax or other step after it out of the model"
            )
        vars(self.model)[_CONFIRMED] = True

    def close(self) -> None:
        self.taps.close()
        if self.windows is not None:
            self.windows.close()

    def finish(
        self,
        output: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        order: Tensor | None = None,
    ) -> Seen:
        """Run the branches on the model's arguments, and sort all that was read by member.

        ``order`` is that in which the last layer's channels are dealt out.
        """
        try:
            if not isinstance(output, Tensor):
                raise ValueError(
                    "an ensemble needs one tensor of logits: turn auxiliary outputs off"
                )
            self._confirm_classifier(output)
            checkpointed = self.taps.checkpointed
            others = self.branches.run(self.shared, args, kwargs, checkpointed=checkpointed)
        finally:
            self.close()
        windows = None
        if self.windows is not None:
            output, windows = self.windows.separate(output)

        def read(records: list[taps.Record], *, channels_last: bool) -> list[Tensor]:
            values = [record.read()[-1] for record in records]
            batch = len(output)  # the windows' copies follow
            return [taps.channels_first(v, channels_last=channels_last)[:batch] for v in values]

        hidden = read(self.hidden, channels_last=isinstance(self.classifiers[0], nn.Linear))
        order = None if order is None else order.to(output.device)  # that of a replica
        if others:
            logits = at_least_float32(torch.stack([output, *others]))
        else:
            logits = members.split_logits(self.settings, output, self.classifiers, hidden, order)
        layers = [[hidden[0], *hidden[len(self.classifiers) :]]]
        layers += [read(layer, channels_last=self.channels_last) for layer in self.layers]
        layers = [members.split(self.settings, values, order) for values in layers]
        output = members.ensemble_logits(self.settings, output, logits)
        return Seen(output, logits, windows, hidden[0], layers)
