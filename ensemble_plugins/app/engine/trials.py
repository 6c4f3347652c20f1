"""The record of a search over settings, which ``choose`` and ``compare --tune`` share."""

import math
from collections.abc import Callable
from typing import Any

from ensemble_plugins.app.engine.metrics import headline, sign_of

Settings = dict[str, Any]


class Trials:
    """``train`` takes a trial's folder name and its settings, and returns validation metrics."""

    def __init__(self, metric: str, train: Callable[[str, Settings], dict[str, Any]]) -> None:
        self.metric, self.train = metric, train
        self.done: list[dict[str, Any]] = []

    def _merit(self, trial: dict[str, Any]) -> float:
        return -math.inf if trial["score"] is None else sign_of(self.metric) * trial["score"]

    def run(self, settings: Settings) -> float:
        """Return the trial's merit, which is higher for a better one. One that raises has lost."""
        self.done.append(trial := {"settings": settings, "score": None})
        score = headline(self.train(f"trial{len(self.done) - 1}", settings), self.metric)
        self.done[-1]["score"] = score if math.isfinite(score) else None
        return self._merit(trial)

    @property
    def record(self) -> dict[str, Any]:
        """The ``settings`` of the first trial that scored best, and all the ``trials``."""
        if all(trial["score"] is None for trial in self.done):
            raise ValueError("every trial diverged: lower optim_wrapper.optimizer.lr")
        return {"settings": max(self.done, key=self._merit)["settings"], "trials": self.done}
