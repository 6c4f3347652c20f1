"""Logging a step's numbers without waiting for the device to compute them."""

from collections import OrderedDict
from typing import Any

import torch
from mmengine.logging import MessageHub
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from torch import Tensor

_MOST_PENDING = 1000
_STEPS_BETWEEN_LINES = 10


class PatientHub(MessageHub):
    """Holds on to tensors until the log is read, and then fetches them all at once."""

    def __init__(self, name: str) -> None:
        self._pending: list[tuple[str, Tensor, int, bool]] = []
        super().__init__(name)

    def update_scalar(self, key: str, value: Any, count: int = 1, resumed: bool = True) -> None:
        if not isinstance(value, Tensor):
            return super().update_scalar(key, value, count, resumed)
        self._pending.append((key, value.detach().reshape(()), count, resumed))
        if len(self._pending) >= _MOST_PENDING:
            self._fetch()

    def _fetch(self) -> None:
        pending, self._pending = self._pending, []
        for device in {value.device for _, value, _, _ in pending}:
            rows = [row for row in pending if row[1].device == device]
            values = torch.stack([row[1] for row in rows]).tolist()
            for (key, _, count, resumed), value in zip(rows, values, strict=True):
                super().update_scalar(key, value, count, resumed)

    def get_scalar(self, key: str) -> Any:
        if any(key == row[0] for row in self._pending):  # the step's time is read at every step
            self._fetch()
        return self._log_scalars[key]

    @property
    def log_scalars(self) -> OrderedDict:
        self._fetch()
        return self._log_scalars

    def state_dict(self) -> dict[str, Any]:
        self._fetch()
        return super().state_dict()


def log_norm_patiently(wrapper: OptimWrapper) -> None:
    """Send the gradient's norm to the log as a tensor. mmengine would fetch it at every step."""
    clip, hub, key = wrapper.clip_func, wrapper.message_hub, f"train/{wrapper.grad_name}"

    def clip_and_log(*args: Any, **kwargs: Any) -> None:
        if (norm := clip(*args, **kwargs)) is not None:
            hub.update_scalar(key, norm)

    wrapper.clip_func = clip_and_log


def is_log_step(runner: Runner, batch_idx: int) -> bool:
    """Whether the log has a line at this step, so that reading the loss costs no further wait."""
    logger = runner.cfg.default_hooks.get("logger") or {}
    is_last = batch_idx + 1 == len(runner.train_dataloader) or runner.iter + 1 == runner.max_iters
    return is_last or (batch_idx + 1) % logger.get("interval", _STEPS_BETWEEN_LINES) == 0
