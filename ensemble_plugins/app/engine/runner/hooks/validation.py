"""The config key ``validate``: scoring the validation split as training goes, keeping the best."""

import copy
from typing import Any

from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.runner.checkpoint import weights_to_cpu

from ensemble_plugins.app.engine.config.editing import section
from ensemble_plugins.app.engine.metrics import sign_of
from ensemble_plugins.core.checks import check_count
from ensemble_plugins.io.progress import say

BEST_WEIGHTS = "best_state_dict"
_DEFAULTS = {"every": 1, "keep_best": True, "metric": None}


def validation_settings(config: Config) -> dict[str, Any] | None:
    if (settings := section(config, "validate", _DEFAULTS)) is None or config.get("all_data"):
        return None
    check_count("validate.every", settings["every"])
    return settings


def _position(runner: Runner) -> tuple[str, int]:
    by_epoch = hasattr(runner.train_loop, "run_epoch")
    return ("epoch", runner.epoch) if by_epoch else ("step", runner.iter)


class ValidationHook(Hook):
    """Records each validation score, and ends the training with the weights that scored best."""

    priority = "HIGH"  # so that it sees an EMAHook's weights before they are swapped out

    def __init__(self, metric: str, keep_best: bool) -> None:
        self.metric, self.keep_best = metric, keep_best
        self.scores: dict[int, float] = {}
        self.weights: dict[str, Any] | None = None

    @property
    def best(self) -> int:
        """The epoch with the best score. Of equals it is the last, which has trained longest."""
        return max(
            self.scores, key=lambda epoch: (sign_of(self.metric) * self.scores[epoch], epoch)
        )

    def before_train(self, runner: Runner) -> None:
        # last.pth is written before its epoch is validated, so a resumed run makes up for that.
        loop, (unit, done) = runner.train_loop, _position(runner)
        last = runner.max_epochs if unit == "epoch" else runner.max_iters
        if done >= max(1, loop.val_begin) and (done % loop.val_interval == 0 or done == last):
            runner.val_loop.run()

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        if self.metric not in metrics:
            raise ValueError(
                f"no metric {self.metric!r}: set validate.metric to one of {', '.join(metrics)}"
            )
        unit, done = _position(runner)
        self.scores[done] = float(metrics[self.metric])
        if self.keep_best and self.best == done:
            self.weights = weights_to_cpu(copy.deepcopy(runner.plain_model.state_dict()))
        line = f"validate {unit} {done}: {self.metric} {self.scores[done]:.4f}"
        say(f"{line}, best at {unit} {self.best}")

    def after_train(self, runner: Runner) -> None:
        if self.weights is not None:
            runner.plain_model.load_state_dict(self.weights)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        record: dict[str, Any] = {"metric": self.metric, "scores": dict(self.scores), "kept": None}
        if self.weights is not None:
            checkpoint[BEST_WEIGHTS], record["kept"] = self.weights, self.best
        checkpoint["meta"]["validation"] = record

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if runner._resume:
            self.scores = checkpoint["meta"].get("validation", {}).get("scores", {})
            self.weights = checkpoint.get(BEST_WEIGHTS)
