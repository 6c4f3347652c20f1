"""The config key ``merge``, and the config of each run that it asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
from mmengine import Config

from ensemble_plugins.core.checks import MAX_MEMBERS, check_choice, check_count, check_weight
from ensemble_plugins.engine.config import overridden

METHODS = ("average", "greedy", "distil", "auto")
MAX_ROUNDS = 100


def shortened(config: Config, share: float) -> Config:
    """Return the config with ``share`` of its epochs or steps, and its schedule scaled to fit."""
    config = overridden(config, {})
    by_epoch = "max_epochs" in config.train_cfg
    key = "max_epochs" if by_epoch else "max_iters"

    def scaled(value: int) -> int:
        return max(1, round(share * value)) if value and share else 0

    config.train_cfg[key] = scaled(config.train_cfg[key])
    if not share:  # the model is only built and initialised
        return overridden(config, {"param_scheduler": None, "ema": None, "validate": None})
    schedulers = config.get("param_scheduler") or []
    for scheduler in [schedulers] if isinstance(schedulers, dict) else schedulers:
        if share != 1 and scheduler.get("by_epoch", True) == by_epoch:
            for name in scheduler.keys() & {"begin", "end", "T_max", "step_size"}:
                scheduler[name] = scaled(scheduler[name])
            if "milestones" in scheduler:
                scheduler["milestones"] = [*map(scaled, scheduler["milestones"])]
            if "end" in scheduler:
                scheduler["end"] = max(scheduler["end"], scheduler.get("begin", 0) + 1)
            elif scheduler.get("begin"):
                scheduler["begin"] = min(scheduler["begin"], config.train_cfg[key] - 1)
    return config


@dataclass(frozen=True)
class Plan:
    """docs/merging.md explains each field. Lengths are shares of the config's own."""

    members: int = 4
    start: float = 0.0
    length: float = 1.0
    rounds: int = 1
    bagging: bool = False
    variations: Sequence[Mapping[str, Any]] = field(default_factory=lambda: [{}])
    method: str = "average"
    distil: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, config: Config) -> "Plan | None":
        given = config.get("merge")
        if given is None or given is False:
            return None
        if not isinstance(given, dict):
            raise ValueError(f"merge must be None or a dict, such as dict(members=4): {given!r}")
        for key in given:
            check_choice("key of merge", key, [item.name for item in fields(cls)])
        return cls(**given)

    def __post_init__(self) -> None:
        check_count("merge.members", self.members, MAX_MEMBERS)
        check_count("merge.rounds", self.rounds, MAX_ROUNDS)
        check_choice("merge.method", self.method, METHODS)
        check_weight("merge.start", self.start)
        if not isinstance(self.distil, Mapping | None):
            raise ValueError(f"merge.distil must be None or a dict, got {self.distil!r}")
        if not self.variations or not all(isinstance(v, Mapping) for v in self.variations):
            raise ValueError(f"merge.variations must list dicts of overrides: {self.variations!r}")
        lengths = {"length": self.length, "distil.length": (self.distil or {}).get("length", 1)}
        for name, length in lengths.items():
            check_weight(f"merge.{name}", length)
            if not length:
                raise ValueError(f"merge.{name} must be above 0")

    @property
    def validates(self) -> bool:
        return self.method in ("greedy", "auto")

    @property
    def distils(self) -> bool:
        return self.method == "distil" or self.distil is not None

    @property
    def teaching(self) -> dict[str, Any]:
        """The keywords of the job's distillation loss."""
        return {k: v for k, v in (self.distil or {}).items() if k not in ("length", "overrides")}

    def start_config(self, config: Config) -> Config:
        return _unmeasured(shortened(config, self.start))

    def member_config(self, config: Config, round: int, member: int) -> Config:
        varied = overridden(config, self.variations[member % len(self.variations)])
        varied = _reseeded(shortened(varied, self.length), 1 + round, member)
        if self.bagging:
            if "size" not in varied.train_dataloader.dataset:
                raise ValueError("merge.bagging needs a classifier or an embedding: remove it")
            varied.train_dataloader.dataset.bootstrap = _seed(config, 0, member)
        return varied if self.validates or self.distils else _unmeasured(varied)

    def student_config(self, config: Config) -> Config:
        settings = self.distil or {}
        changed = overridden(config, settings.get("overrides") or {})
        if not changed.get("val_cfg"):  # the Runner takes all three or none
            changed.val_dataloader = changed.val_evaluator = None
        return _reseeded(shortened(changed, settings.get("length", 1)), 1 + self.rounds, 0)


def _unmeasured(config: Config) -> Config:
    """Spare a run's average over time its pass for batch norm, where only its weights are used."""
    if config.get("ema") not in (None, False):
        config.ema = {**({} if config.ema is True else config.ema), "measure": False}
    return config


def _seed(config: Config, *place: int) -> int:
    seed = (config.get("randomness") or {}).get("seed") or 0
    return int(np.random.SeedSequence([seed, *place]).generate_state(1)[0] >> 1)


def _reseeded(config: Config, *place: int) -> Config:
    return overridden(config, {"randomness": {"seed": _seed(config, *place)}})
