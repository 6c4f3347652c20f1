"""Stopping a run whose numbers are no longer finite, on every rank at the same step."""

import math
from typing import Any

import torch
from mmengine.dist import all_reduce
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch.utils._pytree import tree_leaves

from ensemble_plugins.app.engine.runner.logs import is_log_step
from ensemble_plugins.io.weights import non_finite

_PATIENCE = 20  # mixed precision skips a few overflowing steps by design


class DivergedError(ValueError):
    """The loss, the weights or the outputs are no longer finite."""


def _stop_if(diverged: bool, fault: str) -> None:
    ranks = torch.tensor(int(diverged))
    all_reduce(ranks)
    if ranks:
        raise DivergedError(f"{fault}: lower optim_wrapper.optimizer.lr")


class DivergenceHook(Hook):
    """Watches the loss, the weights after each epoch, and the outputs of a validation or test."""

    priority = "BELOW_NORMAL"  # before the weights are saved

    def __init__(self) -> None:
        self.bad_steps = self.unread_steps = 0
        self.bad_outputs: Any = False
        self.by_design: set[str] = set()

    def before_train(self, runner: Runner) -> None:
        self.by_design = non_finite(dict(runner.model.named_buffers()))  # such as a mask

    def after_train_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        self.unread_steps += 1
        if not is_log_step(runner, batch_idx):
            return
        losses, _ = runner.message_hub.get_scalar("train/loss").data
        for loss in losses[-self.unread_steps :]:
            self.bad_steps = 0 if math.isfinite(loss) else self.bad_steps + 1
        self.unread_steps = 0
        _stop_if(self.bad_steps >= _PATIENCE, f"training diverged by step {runner.iter + 1}")

    def after_train_epoch(self, runner: Runner) -> None:
        diverged = bool(non_finite(runner.model.state_dict()) - self.by_design)
        if runner.iter >= runner.max_iters:  # no later step can recover
            skips_steps = hasattr(runner.optim_wrapper, "loss_scaler")
            diverged |= self.bad_steps > skips_steps
        _stop_if(diverged, f"training diverged by step {runner.iter}")

    def after_val_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        self._check_outputs(kwargs["outputs"], batch_idx + 1 == len(runner.val_dataloader))

    def after_test_iter(self, runner: Runner, batch_idx: int, **kwargs: Any) -> None:
        self._check_outputs(kwargs["outputs"], batch_idx + 1 == len(runner.test_dataloader))

    def _check_outputs(self, outputs: Any, last: bool) -> None:
        # A member that rules a class out has a log probability of minus infinity.
        tensors = [leaf.flatten() for leaf in tree_leaves(outputs) if torch.is_tensor(leaf)]
        if floats := [tensor for tensor in tensors if tensor.is_floating_point()]:
            self.bad_outputs = ~(torch.cat(floats) < math.inf).all() | self.bad_outputs
        if last:  # before the metric, which one rank computes alone
            bad, self.bad_outputs = bool(self.bad_outputs), False
            _stop_if(bad, "the model's outputs are not finite, so its training diverged")
