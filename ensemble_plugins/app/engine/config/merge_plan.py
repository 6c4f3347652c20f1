"""The config key ``merge``, and the config of each run that it asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mmengine import Config

from ensemble_plugins.app.engine.config.editing import overridden, section, shortened
from ensemble_plugins.core.checks import MAX_MEMBERS, check_choice, check_count, check_weight

METHODS = ("average", "greedy", "distil", "auto")
MAX_ROUNDS = 100


@dataclass(frozen=True)
class MergePlan:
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
    def of(cls, config: Config) -> "MergePlan | None":
        settings = section(config, "merge", vars(cls()))
        return None if settings is None else cls(**settings)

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

    def member_folder(self, round: int, number: int) -> str:
        return f"round{round}-member{number}" if self.rounds > 1 else f"member{number}"

    def start_config(self, config: Config) -> Config:
        return _unmeasured(shortened(config, self.start))

    def member_config(self, config: Config, round: int, member: int) -> Config:
        varied = overridden(config, self.variations[member % len(self.variations)])
        varied = _reseeded(shortened(varied, self.length), 1 + round, member)
        if self.bagging:
            varied.train_dataloader.dataset.bootstrap = _seed(config, 0, member)
        return varied if self.validates or self.distils else _unmeasured(varied)

    def student_config(self, config: Config) -> Config:
        settings = self.distil or {}
        changed = overridden(config, settings.get("overrides") or {})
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
