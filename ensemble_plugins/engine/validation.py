"""The config key ``validate``: scoring the validation split as training goes, keeping the best."""

import copy
import sys
import warnings
from typing import Any

from mmengine import Config
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmengine.runner.checkpoint import weights_to_cpu

from ensemble_plugins.core.checks import check_choice, check_count
from ensemble_plugins.engine.config import validates_on_test_data
from ensemble_plugins.engine.job import lower_is_better

BEST_WEIGHTS = "best_state_dict"
_DEFAULTS = {"every": 1, "keep_best": True, "metric": None}


def _settings(config: Config) -> dict[str, Any] | None:
    given = config.get("validate")
    if given is None or given is False or config.get("all_data"):
        return None
    if given is not True and not isinstance(given, dict):
        raise ValueError(f"validate must be True, False or a dict, got {given!r}")
    settings = {**_DEFAULTS, **({} if given is True else given)}
    for key in settings:
        check_choice("key of validate", key, _DEFAULTS)
    check_count("validate.every", settings["every"])
    return settings | {"metric": settings["metric"] or config.get("metric")}


def _hold_out(config: Config) -> None:
    if config.get("val_dataloader"):
        return
    if "split" not in config.train_dataloader.dataset:
        raise ValueError("the config has no validation data: add val_dataloader and val_evaluator")
    config.train_dataloader.dataset.split = "train"


def plan_validation(config: Config, headline: str) -> None:
    """Check ``validate``, and keep its images out of training. ``headline`` is the job's metric."""
    if config.get("validate") and config.get("all_data"):
        warnings.warn("all the images train, so `validate` has none and is off", stacklevel=1)
    if (settings := _settings(config)) is None:
        return
    _hold_out(config)
    if settings["keep_best"] and validates_on_test_data(config):
        raise ValueError(
            "`validate` would choose weights on the test set, which val_dataloader reads too: "
            "give it annotations of its own, or set validate.keep_best=False"
        )
    config.validate = settings | {"metric": settings["metric"] or headline}


def add_validation(config: Config) -> "ValidationHook | None":
    """Give the config the validation loop that ``validate`` asks for, and return its hook."""
    if (settings := _settings(config)) is None:
        return None
    _hold_out(config)
    if not config.get("val_dataloader"):
        config.val_dataloader = copy.deepcopy(config.test_dataloader)
        config.val_dataloader.dataset.split = "val"
    config.val_evaluator = config.get("val_evaluator") or copy.deepcopy(config.test_evaluator)
    config.val_cfg = config.get("val_cfg") or {"type": "ValLoop"}
    config.train_cfg.val_interval = settings["every"]
    return ValidationHook(settings["metric"], settings["keep_best"])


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
        sign = -1 if lower_is_better(self.metric) else 1
        return max(self.scores, key=lambda epoch: (sign * self.scores[epoch], epoch))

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
        if is_main_process():
            line = f"validate {unit} {done}: {self.metric} {self.scores[done]:.4f}"
            print(f"{line}, best at {unit} {self.best}", file=sys.stderr)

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
