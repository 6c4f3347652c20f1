"""The training step of an ensemble, as a timm task."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.loss import LabelSmoothingCrossEntropy
from timm.task import ClassificationTask
from torch import Tensor, nn

from ensemble_plugins.classification.ensemble.head import (
    LAST_LAYER,
    EnsembleHead,
    head_of,
    run_for_terms,
)
from ensemble_plugins.classification.ensemble.members import Terms
from ensemble_plugins.classification.ensemble.settings import Settings
from ensemble_plugins.core import objectives
from ensemble_plugins.teachers.fade import Fade
from ensemble_plugins.teachers.projections import teacher_loss

STATE_VERSION = 1
_PREFIX = "ensemble."


def _objective(
    settings: Settings,
    terms: Terms,
    criterion: objectives.Criterion,
    target: Tensor,
    sample_ids: Tensor | None,
) -> Tensor:
    members = terms.members
    if settings.objective == "mean_logits":
        return criterion(members.mean(0), target)
    if settings.objective == "mean_probabilities":
        return criterion(objectives.log_mean_probability(members), target)
    counts = total = None
    if settings.objective == "multiple_choice":
        counts = objectives.best_members(members, target, settings.top_k)
        total = settings.top_k * len(target)
    if settings.bagging:
        if sample_ids is None:
            raise ValueError(
                "bagging must know which image is which: pass the task sample_ids, from Indexed"
            )
        drawn = objectives.bootstrap_counts(sample_ids.to(members.device), settings.members)
        counts, total = drawn if counts is None else counts * drawn, None
    loss = objectives.member_loss(criterion, members, target, counts, total)
    if terms.votes is not None:
        teacher = (terms.votes.T[..., None] * members).sum(0)
        loss = loss + criterion(teacher, target) / settings.members
        loss = loss + objectives.distillation_loss(members, teacher, settings.temperature)
    return loss


def _label_losses(
    head: EnsembleHead,
    terms: Terms,
    criterion: objectives.Criterion,
    target: Tensor,
    sample_ids: Tensor | None,
) -> dict[str, Tensor]:
    settings, (members, _, classes) = head.settings, terms.members.shape
    loss = objective = _objective(settings, terms, criterion, target, sample_ids)
    if settings.ensemble_weight:
        loss = loss + settings.ensemble_weight * criterion(terms.members.mean(0), target)
    if terms.windows is not None:
        whole = terms.members.mean(0, keepdim=True)
        taught = objectives.distillation_loss(whole, terms.windows.mean(0), settings.temperature)
        alone = objectives.member_loss(criterion, terms.windows, target)
        loss = loss + settings.window_weight * (alone + taught)
    for logits in terms.supervised.values():
        supervision = objectives.member_loss(criterion, logits, target)
        loss = loss + settings.supervision_weight * supervision
    diversity = torch.zeros_like(objective)
    for place, value in terms.diversity.items():
        layer: Any = head.diversity[place]
        term = layer.scaled(value, members, classes, terms.gain if place == LAST_LAYER else 1.0)
        loss, diversity = loss + settings.weight_of_diversity * term, diversity + value.detach()
    # A TreeNet sums over its members, so that each branch learns as fast as it would alone.
    loss = loss * (1 + len(head.branches))
    return {"loss": loss, "members": objective.detach(), "diversity": diversity}


def _with_soft_labels(criterion: Any) -> Any:
    """timm's smoothed loss takes only class numbers. torch's is the same formula."""
    if isinstance(criterion, LabelSmoothingCrossEntropy):
        return nn.CrossEntropyLoss(label_smoothing=criterion.smoothing)
    return criterion


def _losses(
    model: nn.Module,
    criterion: objectives.Criterion,
    images: Tensor,
    target: Tensor,
    sample_ids: Tensor | None,
    teacher_vectors: Sequence[Tensor] | None,
    strength: float,
) -> dict[str, Tensor]:
    head, terms = head_of(model), run_for_terms(model, images)
    labelled, is_fitted = terms, bool(head.teachers and head.teachers.committee)
    if head.teachers and is_fitted and teacher_vectors is None:
        teacher_vectors, target = head.teachers.targets(images, target, sample_ids)
        criterion = _with_soft_labels(criterion)
    elif (
        (terms.projected or head.had_teachers)
        and not is_fitted
        and not (known := objectives.is_labelled(target)).all()
    ):
        if not known.any():  # every weight must still get a gradient
            known, criterion = ~known, lambda logits, _: 0 * logits.sum()
        labelled, target = terms.of_images(known), target[known].clamp(min=0)
        sample_ids = None if sample_ids is None else sample_ids.to(known.device)[known]
    losses = _label_losses(head, labelled, criterion, target, sample_ids)
    if terms.projected:
        if teacher_vectors is None and head.teachers is None:
            raise ValueError("this model has teacher_widths: pass teacher_vectors to the task")
        if teacher_vectors is None:  # once they have faded, the teachers need not run
            teacher_vectors = (
                head.teachers(images) if head.teachers and strength else terms.projected
            )
        taught = teacher_loss(terms.projected, teacher_vectors)
        losses["loss"] = losses["loss"] + strength * head.settings.teacher_weight * taught
        losses["teachers"] = taught.detach()
    return {**losses, "output": terms.logits}


class EnsembleTask(ClassificationTask):
    """timm's ``ClassificationTask`` for an ensemble.

    The criterion (cross-entropy by default) is applied to each member, so mixup, smoothing and
    BCE carry over. The result has ``loss``, the logits in ``output``, and for logging the members'
    loss in ``members`` and the unweighted diversity loss in ``diversity``. With teachers,
    their unweighted loss is in ``teachers``.

    Args:
        model: an ensemble, from ``wrap`` or ``timm.create_model("ensemble_<name>")``.
        *args: those of timm's task: ``criterion``, ``criterion_kwargs`` and ``device``.
        **kwargs: the same, by name. The device is the model's by default.
    """

    def __init__(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        fade = Fade(head_of(model).settings.teacher_steps)
        if len(args) < 3:
            kwargs.setdefault("device", next(model.parameters()).device)
        super().__init__(model, *args, **kwargs)
        self.fade = fade

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        sample_ids: Tensor | None = None,
        teacher_vectors: Sequence[Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """With teachers, a label of -1 marks an unlabelled image.

        ``sample_ids`` are those of ``Indexed``. Bagging needs them, and fitted teachers then need
        not run. Only a model with ``teacher_widths`` needs ``teacher_vectors``.
        """
        model = self.trainable_module
        if head_of(model).awaits_probe:
            raise ValueError(
                "linear_probe=True is for timm's train.py under `ensemble-plugins run`: "
                "in a loop of your own, drop it and call linear_probe(model, loader)"
            )
        extras = sample_ids, teacher_vectors, self.fade.take_step(model.training)
        return _losses(model, self.criterion, input, target, *extras)

    def get_task_state(self, module: nn.Module | None = None, ema: bool = False) -> dict[str, Any]:
        head = head_of(self.get_eval_model(module, ema))
        steps = {"steps": self.fade.step} if self.fade.step else {}
        return {"format_version": STATE_VERSION, "ensemble": head.state_dict(), **steps}

    def get_checkpoint_state(self, ema: bool = False, **kwargs: Any) -> dict[str, Any]:
        """Keep ``state_dict`` stock, so that timm's ``validate.py`` reads it without us."""
        if ema and not self.has_ema():
            return {}
        state = super().get_checkpoint_state(ema=ema, **kwargs)
        weights = state["state_dict_ema" if ema else "state_dict"]
        for key in [key for key in weights if key.startswith(_PREFIX)]:
            del weights[key]
        return state

    def load_checkpoint_state(
        self,
        state_dict: dict[str, Any],
        task_state: dict[str, Any] | None = None,
        ema: bool = False,
        strict: bool = True,
    ) -> None:
        task_state = task_state or self.get_task_state(ema=ema)  # a stock checkpoint has none
        self.fade.step = task_state.get("steps", 0)
        super().load_checkpoint_state(
            {**ensemble_weights(task_state), **state_dict}, None, ema, strict
        )


def ensemble_weights(task_state: dict[str, Any]) -> dict[str, Tensor]:
    """Return the weights that a timm checkpoint keeps outside its ``state_dict``."""
    if task_state.get("format_version") != STATE_VERSION:
        raise ValueError(
            f"the checkpoint's ensemble has format version {task_state.get('format_version')!r} "
            f"and this release reads version {STATE_VERSION}: upgrade ensemble-plugins"
        )
    return {_PREFIX + key: value for key, value in task_state["ensemble"].items()}
