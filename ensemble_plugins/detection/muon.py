"""The Muon optimiser (Jordan and others), with which a detector's new layers learn far sooner.

torch's takes no convolutions. It and timm's always multiply in bfloat16, which takes seconds a step
on a CPU that lacks the instructions.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from mmengine.registry import OPTIMIZERS
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from ensemble_plugins.core.bfloat16 import has_bfloat16

_POLYNOMIAL = 3.4445, -4.775, 2.0315  # of each Newton-Schulz step, as published
_NARROWEST = 4  # outputs or inputs of a layer that counts as a matrix
_ADAMW_STEP = 0.2  # the root mean square of AdamW's usual step, which lets both share a rate


def _orthogonal(matrices: Tensor) -> Tensor:
    """Return a stack of matrices with their singular values brought near to 1."""
    from timm.optim.muon import zeropower_via_newtonschulz

    dtype = torch.bfloat16 if has_bfloat16(matrices.device.type) else torch.float32
    return zeropower_via_newtonschulz(matrices, 5, [_POLYNOMIAL], dtype=dtype)


@OPTIMIZERS.register_module()
class ConvMuon(torch.optim.Optimizer):
    """Muon for convolutions and linear layers, and AdamW for biases, norms and depthwise kernels.

    Args:
        params: the parameters, or groups of them.
        lr: the rate of both.
        weight_decay: as in AdamW.
        momentum: Muon's, which is Nesterov's.
    """

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, weight_decay: float = 0.01, momentum: float = 0.95
    ) -> None:
        # With `fused`, a state that is loaded has its counts of steps on the parameters' device.
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "fused": True}
        super().__init__(params, settings)

    def _kept(self, weights: list[Any], name: str, start: Callable[[Any], Tensor]) -> list[Tensor]:
        for each in weights:
            if name not in self.state[each]:
                self.state[each][name] = start(each)
        return [self.state[each][name] for each in weights]

    def _muon(self, weights: list[Any], group: dict[str, Any]) -> None:
        """Step layers of one shape together."""
        means, share = self._kept(weights, "exp_avg", torch.zeros_like), 1 - group["momentum"]
        ahead = [
            mean.lerp_(each.grad, share).lerp(each.grad, share).flatten(1)
            for each, mean in zip(weights, means, strict=True)
        ]
        rate = group["lr"] * _ADAMW_STEP * max(ahead[0].shape) ** 0.5
        for each, step in zip(weights, _orthogonal(torch.stack(ahead)), strict=True):
            each.mul_(1 - group["lr"] * group["weight_decay"])
            each.sub_(step.reshape_as(each), alpha=rate)

    def _adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        adamw(
            weights,
            [each.grad for each in weights],
            self._kept(weights, "exp_avg", torch.zeros_like),
            self._kept(weights, "exp_avg_sq", torch.zeros_like),
            [],
            self._kept(weights, "step", lambda each: torch.zeros((), device=each.device)),
            **{key: group[key] for key in ("lr", "weight_decay", "fused")},
            beta1=0.9,
            beta2=0.95,
            eps=1e-7,
            amsgrad=False,
            maximize=False,
        )

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            shapes = defaultdict(list)
            for each in (each for each in group["params"] if each.grad is not None):
                is_matrix = each.ndim > 1 and min(each.shape[:2]) >= _NARROWEST
                shapes[each.shape if is_matrix else None].append(each)
            with torch.no_grad():
                for shape, weights in shapes.items():
                    (self._muon if shape else self._adamw)(weights, group)
        return loss
