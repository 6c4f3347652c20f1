"""The keywords of ``wrap`` and of ``timm.create_model("ensemble_...")``."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from ensemble_plugins.core.checks import MAX_MEMBERS, check_choice, check_count, check_weight
from ensemble_plugins.core.split_head import auto_members

DEFAULT_DIVERSITY_WEIGHTS = {
    "activation": 1.0,
    "adversarial": 1.0,
    "disagreement": 0.05,
    "negative_correlation": 0.1,
    "absolute_correlation": 0.1,
    "none": 0.0,
}
OBJECTIVES = ("independent", "mean_logits", "mean_probabilities", "multiple_choice", "distillation")
_PUBLISHED_MEMBERS = 4
# With any of these a member has weights, images or a role of its own, so it must stay the same.
_OF_FIXED_MEMBERS = (
    *("shares", "overlap", "diversity_layers", "supervised_layers", "branch_after", "bagging"),
    "window_layer",
)


@dataclass(frozen=True)
class Settings:
    """The options of ``wrap`` and of ``timm.create_model("ensemble_<name>")``.

    Args:
        members: how many slices of the last hidden layer, or branches, from 1 to 64. ``"auto"``
            gives each about 64 channels, and more where there are many classes. It is the
            published 4 if you ask for a diversity loss, or for anything that needs fixed members.
        redraw: deals the channels out anew at each training step. By default it is on where
            ``"auto"`` sets the count by the channels. In eval mode the members are always fixed.
        shares: each member's relative width. Equal by default.
        overlap: widens each member's slice by this fraction of its width.
        diversity: ``"activation"``, ``"adversarial"``, ``"disagreement"`` (DivLoss),
            ``"negative_correlation"``, ``"absolute_correlation"`` or ``"none"``. By default
            a given number of fixed members have the activation loss, and all others have none.
        diversity_weight: by default 1 for the first two, 0.05 for DivLoss and otherwise 0.1.
        diversity_scaling: ``"relative"``, or the published ``"raw"``, which needs a weight.
        diversity_layers: names of earlier layers that get the diversity loss too.
        supervised_layers: names of earlier layers whose members get classifiers of their own.
        supervision_weight: the weight of those classifiers' loss.
        objective: ``"independent"``, ``"mean_logits"``, ``"mean_probabilities"``,
            ``"multiple_choice"`` or ``"distillation"`` (ONE).
        ensemble_weight: the weight of an extra loss on the mean logits.
        top_k: in multiple choice learning, how many members each image trains.
        temperature: for ``"distillation"`` and for windows.
        branch_after: makes a TreeNet. A layer's name, ``"input"``, ``"early"`` or ``"late"``.
        branch_init: ``"perturbed"``, ``"random"`` or ``"copy"``.
        bagging: trains each member on a bootstrap sample. The task then needs ``sample_ids``.
        window_layer: the name of a layer whose feature map is cut into windows.
        window_side: a window's side, as a fraction of the map's.
        window_weight: the weight of the windows' loss.
        teachers: frozen networks whose vectors the model learns to predict: timm names,
            checkpoints, exports, modules, or a ``Teachers``. Unless that is fitted, they run on
            each batch.
        teacher_weight: the weight of that loss.
        teacher_steps: the number of batches over which that weight falls to 0. Give about 80% of
            your training's. By default it stays constant, which hurts if a teacher is weak.
        teacher_widths: in place of ``teachers``, the widths of vectors that you computed
            yourself, and give to the task as ``teacher_vectors``.
    """

    members: Any = "auto"
    shares: Sequence[float] | None = None
    overlap: float = 0.0
    diversity: Any = None
    diversity_weight: float | None = None
    diversity_scaling: str = "relative"
    diversity_layers: Sequence[str] = ()
    supervised_layers: Sequence[str] = ()
    supervision_weight: float = 0.5
    objective: str = "independent"
    ensemble_weight: float = 0.0
    top_k: int = 1
    temperature: float = 3.0
    branch_after: str | None = None
    branch_init: str = "perturbed"
    bagging: bool = False
    window_layer: str | None = None
    window_side: float = 0.5
    window_weight: float = 1.0
    teachers: Any = None
    teacher_weight: float = 8.0
    teacher_steps: float | None = None
    teacher_widths: Sequence[int] = ()
    redraw: bool | None = None

    def __post_init__(self) -> None:
        for name in ("diversity_layers", "supervised_layers"):
            if isinstance(getattr(self, name), str):  # one name, as a command line gives it
                object.__setattr__(self, name, (getattr(self, name),))
        self._fill_defaults()
        if self.members != "auto":
            check_count("members", self.members, MAX_MEMBERS)
        check_count("top_k", self.top_k, MAX_MEMBERS if self.members == "auto" else self.members)
        check_choice("diversity", self.diversity, DEFAULT_DIVERSITY_WEIGHTS)
        check_choice("diversity_scaling", self.diversity_scaling, ("relative", "raw"))
        check_choice("objective", self.objective, OBJECTIVES)
        check_choice("branch_init", self.branch_init, ("perturbed", "random", "copy"))
        check_weight("diversity_weight", self.weight_of_diversity)
        if self.teacher_steps is not None:
            check_weight("teacher_steps", self.teacher_steps)
        weights = "ensemble_weight", "supervision_weight", "window_weight", "teacher_weight"
        for name in ("overlap", *weights, "temperature", "window_side"):
            check_weight(name, getattr(self, name))
        faults = {
            f"redraw must be True or False, got {self.redraw!r}": self.redraw not in (True, False),
            f"{self._fixed_by} needs members that stay the same: drop it, or drop redraw=True": (
                self.redraw and self._fixed_by
            ),
            "give teachers or teacher_widths, not both": self.teachers and self.teacher_widths,
            "temperature must be above 0": self.temperature == 0,
            f"window_side must be above 0 and below 1, got {self.window_side}": (
                not 0 < self.window_side < 1
            ),
            "windows share what branches would copy: drop window_layer or branch_after": (
                self.window_layer and self.branch_after
            ),
            f"shares must hold {self.members} numbers, one for each member, got {self.shares}": (
                self.shares is not None and len(self.shares) != self.members
            ),
            "shares and overlap divide the last layer: drop them, or drop branch_after": (
                self.branch_after and (self.shares or self.overlap)
            ),
            'diversity_scaling="raw" has no default weight: give diversity_weight': (
                self.diversity_scaling == "raw" and self.diversity_weight is None
            ),
            f"bagging needs a loss for each member, which {self.objective!r} lacks: drop one": (
                self.bagging and self.objective.startswith("mean_")
            ),
        }
        for message, applies in faults.items():
            if applies:
                raise ValueError(message)

    @property
    def _fixed_by(self) -> str | None:
        """The first setting under which members cannot be drawn anew."""
        names = [name for name in _OF_FIXED_MEMBERS if getattr(self, name)]
        names += ['diversity="adversarial"'] * (self.diversity == "adversarial")
        names += [f"objective={self.objective!r}"] * (self.objective != "independent")
        return names[0] if names else None

    def _fill_defaults(self) -> None:
        diverse = self.diversity not in (None, "none") or self.diversity_weight is not None
        if self.members == "auto" and not self.redraw and (self._fixed_by or diverse):
            object.__setattr__(self, "members", _PUBLISHED_MEMBERS)
        if self.redraw is None:
            object.__setattr__(self, "redraw", self.members == "auto")
        if self.diversity is None:
            is_plain = (self.redraw or self.members == "auto") and not diverse
            object.__setattr__(self, "diversity", "none" if is_plain else "activation")

    def for_layer(self, width: int, classes: int) -> "Settings":
        """Return the settings with a number of members, for a classifier of that shape."""
        is_open = self.members == "auto"
        return replace(self, members=auto_members(width, classes)) if is_open else self

    @property
    def weight_of_diversity(self) -> float:
        weight = self.diversity_weight
        return DEFAULT_DIVERSITY_WEIGHTS[self.diversity] if weight is None else weight

    @property
    def earlier_layers(self) -> list[str]:
        return list(dict.fromkeys([*self.diversity_layers, *self.supervised_layers]))

    def supervises(self, layer: str) -> bool:
        """Whether an earlier layer gets member classifiers. Some diversity losses need them."""
        on_logits = self.diversity not in ("activation", "adversarial", "none")
        return layer in self.supervised_layers or on_logits

    @property
    def member_shares(self) -> Sequence[float]:
        return self.shares or [1] * self.members

    @property
    def why_not_foldable(self) -> str | None:
        if self.objective == "mean_probabilities":
            return (
                "this ensemble averages probabilities, which no linear layer can do: deploy it as "
                'it is, or train with objective="independent" or "mean_logits"'
            )
        if self.branch_after and self.objective != "distillation":
            return (
                "a TreeNet's branches are separate networks, so it does not fold: deploy it as it "
                'is, take one branch with extract_branch, or train with objective="distillation"'
            )
        return None


KEYWORDS = tuple(field.name for field in fields(Settings))
