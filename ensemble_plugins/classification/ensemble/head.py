"""The one child that makes a stock timm model an ensemble, and how to reach it from outside.

It holds the settings and the weights that the stock model lacks, so ``fold`` only takes it away.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from timm.utils import unwrap_model
from torch import Tensor, nn

from ensemble_plugins.classification.ensemble import members, taps
from ensemble_plugins.classification.ensemble.branches import Branches, grow_branches
from ensemble_plugins.classification.ensemble.diversity import LayerDiversity, MemberClassifiers
from ensemble_plugins.classification.ensemble.members import MemberOutputs, Terms
from ensemble_plugins.classification.ensemble.reading import Reading, Seen
from ensemble_plugins.classification.ensemble.settings import Settings
from ensemble_plugins.classification.ensemble.windows import check_windows
from ensemble_plugins.core.diversity import at_least_float32
from ensemble_plugins.core.split_head import draw_order
from ensemble_plugins.teachers.frozen import Teachers
from ensemble_plugins.teachers.projections import Projections

LAST_LAYER = "0"


@dataclass
class Request:
    """Asks the next pass for more than its logits."""

    for_loss: bool
    wrapped: bool
    """A wrapper such as DDP knows only of what the model returns, so the answer goes that way."""
    order: Tensor | None
    """The channels as they are dealt out for this pass, if members are drawn anew."""
    answer: Any = None


def _note_settings(head: Any, _state: Any, _prefix: str, metadata: dict[str, Any]) -> None:
    """Keep a bare state dict from being exported as a stock model that computes something else."""
    metadata["ensemble_plugins"] = {"why_not_foldable": head.settings.why_not_foldable}


class EnsembleHead(nn.Module):
    """Holds the settings, and every weight that the stock model lacks."""

    def __init__(self, model: Any, settings: Settings) -> None:
        super().__init__()
        self.classes, self.width = taps.classifier_layers(model)[0].weight.shape[:2]
        self.settings = settings = settings.for_layer(self.width, self.classes)
        self.request: Request | None = None
        self.reading: Reading | None = None
        self.warned = False
        self.awaits_probe = False  # which `ensemble-plugins run` gives it
        self.register_state_dict_post_hook(_note_settings)
        self.branches = Branches()
        if settings.branch_after and settings.members > 1:
            self.branches = grow_branches(
                model, settings.members - 1, settings.branch_after, settings.branch_init
            )
        if settings.window_layer:
            check_windows(model, settings)

        # Both are keyed by a layer's place: 0 for the last, then those of `earlier_layers`.
        self.diversity, self.supervisors = nn.ModuleDict(), nn.ModuleDict()
        sizes = {LAST_LAYER: self._last_sizes()}
        for place, (name, parts) in enumerate(self._earlier_layers(model).items(), 1):
            if name in settings.diversity_layers:
                sizes[str(place)] = [part.shape[1] for part in parts]
            if settings.supervises(name):
                self.supervisors[str(place)] = MemberClassifiers(parts, self.classes)
        for key in sizes if settings.diversity != "none" else ():
            self.diversity[key] = LayerDiversity(settings, sizes[key])
        distils = settings.objective == "distillation"
        self.gate = nn.Linear(self.width, settings.members) if distils else None
        self.teachers: Teachers | None = None
        if isinstance(settings.teachers, Teachers):
            self.teachers = settings.teachers
        elif settings.teachers:
            self.teachers = Teachers(settings.teachers, getattr(model, "pretrained_cfg", {}))
        self.settings = replace(settings, teachers=None)  # or a copy of the model would copy them
        widths = self.teachers.widths if self.teachers else settings.teacher_widths
        self.projections = Projections(self.width, widths)
        self.had_teachers = bool(self.teachers)  # whose unlabelled images then count for nothing
        self.teachers = self.teachers if widths else None

    def _last_sizes(self) -> list[int]:
        if self.branches:
            return [self.width] * self.settings.members
        return [part.stop - part.start for part in members.slices(self.settings, self.width)]

    def _earlier_layers(self, model: nn.Module) -> dict[str, list[Tensor]]:
        """Return each member's part of each earlier layer, on a trial image."""
        if not (names := self.settings.earlier_layers):
            return {}
        with taps.trial_run(model, self.branches) as images, torch.no_grad():
            reading = Reading(model, self.settings, self.branches, for_loss=True)
            layers = reading.finish(model(images), (images,), {}).layers
        return dict(zip(names, layers[1:], strict=True))

    def check_classifier(self, model: Any) -> None:
        """Refuse a classifier that ``reset_classifier`` has left unfit for these weights."""
        size = taps.classifier_layers(model)[0].weight.shape[:2]
        if size != (self.classes, self.width) and list(self.parameters()):
            raise ValueError(
                "the classifier changed size, but this ensemble has weights of its own for the "
                "old one: call reset_classifier before wrap, or pass num_classes to create_model"
            )

    def forward(self, logits: Tensor) -> Tensor:
        """An ``nn.Sequential`` calls each of its children, and so this one too."""
        return logits

    def terms(self, seen: Seen, classifier_weight: Tensor) -> Terms:
        """Apply these weights. DDP requires that this happen inside the model's own call."""
        votes = None
        if self.gate is not None:
            votes = at_least_float32(self.gate(seen.hidden.mean(2).detach())).softmax(1)
        supervised = {
            place: classifiers(seen.layers[int(place)])
            for place, classifiers in self.supervisors.items()
        }
        diversity = {
            place: loss(seen.layers[int(place)], supervised.get(place, seen.members))
            for place, loss in self.diversity.items()
        }
        gain = seen.members.new_ones(())
        if LAST_LAYER in self.diversity:
            weight = at_least_float32(classifier_weight.detach())
            gain = torch.linalg.vector_norm(weight).square() / len(weight)
        projected = self.projections(seen.hidden.mean(2)) if self.projections else []
        return Terms(
            seen.logits, seen.members, seen.windows, votes, gain, supervised, diversity, projected
        )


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


def _ask(model: nn.Module, images: Tensor, *, for_loss: bool) -> Any:
    head, order = head_of(model), None
    if head.settings.redraw and head.training:
        weight = taps.classifier_layers(unwrap(model))[0].weight
        order = draw_order(weight.shape[1], weight.device, shared=for_loss)
    request = head.request = Request(for_loss, unwrap(model) is not model, order)
    try:
        returned = model(images)
    finally:
        if head.reading is not None:  # the pass failed
            head.reading.close()
        head.request = head.reading = None
    answer = members.by_member(returned) if request.wrapped else request.answer
    if not isinstance(answer, tuple):
        raise ValueError(
            f"{type(model).__name__} bypassed the ensemble's hooks: it must call the model, "
            "not its forward method, and return what that returns"
        )
    return answer


def member_outputs(model: nn.Module, images: Tensor) -> MemberOutputs:
    """Run an ensemble once, and return its logits and those of each slice or branch.

    Args:
        model: an ensemble, which may be inside DDP or compiled.
        images: a normalised batch.
    """
    return MemberOutputs(*_ask(model, images, for_loss=False))


def run_for_terms(model: nn.Module, images: Tensor) -> Terms:
    """Run an ensemble once, and return what its loss is made from."""
    return _ask(model, images, for_loss=True)
