"""The one child that makes a stock timm model an ensemble.

The classifier stays the stock layer. Member m's logits are M · W_m · x_m + b, whose mean is the
layer's own output, so the model is folded at all times and ``fold`` only takes this child away.
"""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from timm.utils import unwrap_model
from torch import Tensor, nn

from ensemble_plugins.classification import taps
from ensemble_plugins.classification.branches import Replay, grow_branches
from ensemble_plugins.classification.diversity import LayerDiversity, MemberClassifiers
from ensemble_plugins.classification.settings import Settings
from ensemble_plugins.classification.windows import Windows
from ensemble_plugins.core.diversity import at_least_float32
from ensemble_plugins.core.objectives import log_mean_probability
from ensemble_plugins.core.partition import member_slices


def _entropy(logits: Tensor) -> Tensor:
    return torch.special.entr(logits.softmax(-1)).sum(-1)


@dataclass
class MemberOutputs:
    """What one forward pass of an ensemble yields."""

    logits: Tensor
    """The model's ordinary output, ``(batch, classes)``."""
    members: Tensor
    """Each member's logits, ``(members, batch, classes)``."""
    _layers: list[list[Tensor]] = field(repr=False)
    _hidden: Tensor = field(repr=False)
    _windows: Tensor | None = field(default=None, repr=False)

    @property
    def entropy(self) -> Tensor:
        """The entropy of the members' mean prediction, in nats, ``(batch,)``."""
        return _entropy(log_mean_probability(self.members))

    @property
    def mutual_information(self) -> Tensor:
        """The part of the entropy that comes from members disagreeing, ``(batch,)``."""
        return (self.entropy - _entropy(self.members).mean(0)).clamp(min=0)


class EnsembleHead(nn.Module):
    """Holds the settings, and every weight that the stock model lacks."""

    windows: Windows | None = None

    def __init__(self, model: Any, settings: Settings) -> None:
        super().__init__()
        self.settings, self.classes = settings, model.num_classes
        self.width = taps.classifier_layers(model)[0].weight.shape[1]
        self.channels_last = getattr(model, "output_fmt", None) == "NHWC"
        self.recording, self.warned = False, False
        self.outputs: MemberOutputs | None = None
        self.branches = nn.ModuleList()
        self.shared_taps: list[taps.Tap] = []
        if settings.branch_after and settings.members > 1:
            self.branches, self.shared_taps = grow_branches(
                model, settings.members - 1, settings.branch_after, settings.branch_init
            )
        if settings.window_layer:
            self.windows = Windows(model, settings, channels_last=self.channels_last)
        self._tap_classifiers(model)
        self.layer_taps = [self._tap_layer(model, name) for name in settings.earlier_layers]

        # Both are keyed by a layer's place: 0 for the last, then those of `earlier_layers`.
        self.diversity, self.supervisors = nn.ModuleDict(), nn.ModuleDict()
        sizes = {0: [self.width] * settings.members if self.branches else self._sizes(self.width)}
        if self.layer_taps:
            self._open()
            with taps.trial_run(model, self.branches) as images, torch.no_grad():
                layers = self._collect(model(images), (images,), {})._layers
            for place, name in enumerate(settings.earlier_layers, 1):
                if name in settings.diversity_layers:
                    sizes[place] = [member.shape[1] for member in layers[place]]
                if settings.supervises(name):
                    self.supervisors[str(place)] = MemberClassifiers(layers[place], self.classes)
        for place in sizes if settings.diversity != "none" else ():
            self.diversity[str(place)] = LayerDiversity(settings, sizes[place])
        distils = settings.objective == "distillation"
        self.gate = nn.Linear(self.width, settings.members) if distils else None

    def gain(self) -> Tensor:
        """Return the mean squared row norm of the classifier."""
        weight = at_least_float32(self.classifiers[0].weight.detach())
        return weight.square().sum() / len(weight)

    def _slices(self, width: int) -> list[slice]:
        return member_slices(width, self.settings.member_shares, self.settings.overlap)

    def _sizes(self, width: int) -> list[int]:
        return [part.stop - part.start for part in self._slices(width)]

    def _tap_classifiers(self, model: nn.Module) -> None:
        self.classifiers = taps.classifier_layers(model)  # a plain list: the model owns them
        others = [taps.classifier_layers(branch)[0] for branch in self.branches]
        self.classifier_taps = [taps.Tap(m, reads_input=True) for m in self.classifiers + others]

    def _tap_layer(self, model: nn.Module, name: str) -> list[taps.Tap]:
        """Tap the layer in each branch, or once if it is shared."""
        layers = [taps.find_layer(model, name)]
        layers += [dict(branch.named_modules()).get(name, self) for branch in self.branches]
        return [taps.Tap(m) for m in layers if m is not self and not isinstance(m, Replay)]

    def _all_taps(self) -> list[taps.Tap]:
        return self.shared_taps + self.classifier_taps + [t for ts in self.layer_taps for t in ts]

    def _open(self) -> None:
        for tap in self._all_taps():
            tap.values = []

    def close(self) -> None:
        for tap in self._all_taps():
            tap.values = None
        if self.windows:
            self.windows.open = False

    def _follow_classifier(self, model: Any) -> None:
        """Move to a classifier that ``reset_classifier`` or the like has put in place."""
        layers: list[Any] = taps.classifier_layers(model)
        if all(new is old for new, old in zip(layers, self.classifiers, strict=False)):
            return
        resized = (model.num_classes, layers[0].weight.shape[1]) != (self.classes, self.width)
        if resized and list(self.parameters()):
            raise ValueError(
                "the classifier changed size, but this ensemble has weights of its own for the "
                "old one: call reset_classifier before wrap, or pass num_classes to create_model"
            )
        self._tap_classifiers(model)

    def _read(self, tap: taps.Tap, batch: int, *, channels_last: bool) -> Tensor:
        if not tap.values:
            raise ValueError("a layer of this ensemble was not run: check the layers named")
        return taps.channels_first(tap.values[-1], channels_last=channels_last)[:batch]

    def _split(self, values: list[Tensor]) -> list[Tensor]:
        if len(values) > 1:  # one for each branch
            return values
        return [values[0][:, part] for part in self._slices(values[0].shape[1])]

    def _deviations(self, classifier: Any, hidden: Tensor) -> Tensor:
        """Return each member's logits minus their mean. Members share overlapping weights."""
        channels = torch.arange(hidden.shape[1], device=hidden.device)
        masks = torch.stack(
            [(channels >= s.start) & (channels < s.stop) for s in self._slices(len(channels))]
        )
        scales = (len(masks) * masks / masks.sum(0) - 1).to(hidden.dtype)
        return F.linear(scales[:, None] * hidden.mean(2), classifier.weight.flatten(1))

    def _collect(
        self, output: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> MemberOutputs:
        if not isinstance(output, Tensor):
            raise ValueError("an ensemble needs one tensor of logits: turn auxiliary outputs off")
        windows = None
        if self.windows and self.windows.open:
            output, windows = self.windows.separate(output)
        batch = len(output)
        logits = [output, *(branch(*args, **kwargs) for branch in self.branches)]
        members = at_least_float32(torch.stack(logits))
        linear = isinstance(self.classifiers[0], nn.Linear)
        hidden = [self._read(tap, batch, channels_last=linear) for tap in self.classifier_taps]
        if not self.branches:
            parts = map(self._deviations, self.classifiers, hidden)
            members = members + torch.stack(list(parts)).mean(0)
        if self.settings.objective == "mean_probabilities":
            output = log_mean_probability(members).to(output.dtype)
        elif self.settings.why_not_foldable:
            output = members.mean(0).to(output.dtype)
        layers = [[hidden[0], *hidden[len(self.classifiers) :]]]
        layers += [
            [self._read(tap, batch, channels_last=self.channels_last) for tap in layer]
            for layer in self.layer_taps
        ]
        self.close()
        return MemberOutputs(
            output, members, [*map(self._split, layers)], hidden[0].mean(2), windows
        )

    def before_model(self, model: nn.Module) -> None:
        if model.training and torch.is_grad_enabled() and not self.recording and not self.warned:
            self.warned = True
            warnings.warn(
                "This ensemble is being trained WITHOUT its member and diversity losses, so it "
                "will be no better than a plain model. Take the loss from EnsembleTask(model), "
                "or start timm's script as `ensemble-plugins run train.py ...`.",
                stacklevel=1,
            )
        if self.recording or self.settings.why_not_foldable:
            self._follow_classifier(model)
            self._open()
        if self.windows:
            self.windows.open = self.recording and model.training

    def after_model(self, output: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if not self.recording and not self.settings.why_not_foldable:
            return output
        outputs = self._collect(output, args, kwargs)
        self.outputs = outputs if self.recording else None
        return outputs.logits


def _before(model: Any, args: tuple[Any, ...]) -> None:
    model.ensemble.before_model(model)


def _after(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor:
    return model.ensemble.after_model(output, args, kwargs)


def attach(model: nn.Module, settings: Settings) -> None:
    like = next(model.parameters())
    try:
        head = EnsembleHead(model, settings)
    except ValueError:
        taps.remove_hooks(model)
        raise
    model.ensemble = head.to(like.device, like.dtype).train(model.training)
    model.register_forward_pre_hook(_before)
    model.register_forward_hook(_after, with_kwargs=True)


def unwrap(model: nn.Module) -> nn.Module:
    """Look through any stack of DDP, EMA and ``torch.compile`` wrappers."""
    while (inner := unwrap_model(model)) is not model:
        model = inner
    return model


def is_ensemble(model: nn.Module) -> bool:
    return isinstance(getattr(unwrap(model), "ensemble", None), EnsembleHead)


def head_of(model: nn.Module) -> EnsembleHead:
    head = getattr(unwrap(model), "ensemble", None)
    if not isinstance(head, EnsembleHead):
        raise ValueError(
            f"{taps.model_name(model)} is not an ensemble: "
            "pass it to wrap(), or create it as ensemble_<name>"
        )
    return head


def member_outputs(model: nn.Module, images: Tensor) -> MemberOutputs:
    """Run an ensemble once, and return its logits with each member's."""
    head = head_of(model)
    head.recording = True
    try:
        model(images)
        assert head.outputs is not None
        return head.outputs
    finally:
        head.recording, head.outputs = False, None
        head.close()
