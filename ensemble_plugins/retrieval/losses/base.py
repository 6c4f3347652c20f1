"""What our composite losses share: precision, and care for parameters of their own."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from pytorch_metric_learning.losses import BaseMetricLossFunction
from torch import Tensor

from ensemble_plugins.core.diversity import at_least_float32
from ensemble_plugins.core.ranks import mean_over_ranks, world_size

_STEPS_BEFORE_WARNING = 100


def reduced(value: Tensor) -> dict[str, Any]:
    return {"losses": value, "indices": None, "reduction_type": "already_reduced"}


class CompositeLoss(BaseMetricLossFunction):
    """Computes in float32 or better, and keeps its parameters equal on all ranks.

    PML's ``DistributedLossWrapper`` does not synchronise a loss's parameters.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._calls = 0
        self._first_values: list[Tensor] = []

    def _watch_parameters(self, parameters: list[Any]) -> None:
        if self._calls == 0:
            for parameter in parameters if world_size() > 1 else ():
                dist.broadcast(parameter.data, src=0)
                parameter.register_hook(mean_over_ranks)
            self._first_values = [parameter.detach().clone() for parameter in parameters]
        self._calls += 1
        if self._calls == _STEPS_BEFORE_WARNING:
            if all(map(torch.equal, self._first_values, parameters)):
                warnings.warn(
                    f"The parameters of {type(self).__name__} have not changed in {self._calls} "
                    "steps. Give loss_fn.parameters() to an optimiser.",
                    stacklevel=1,
                )
            self._first_values = []

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor | None = None,
        indices_tuple: tuple[Tensor, ...] | None = None,
        ref_emb: Tensor | None = None,
        ref_labels: Tensor | None = None,
    ) -> Any:
        if any(parameter.device != embeddings.device for parameter in self.parameters()):
            self.to(embeddings.device)  # as PML's own losses do
        trained = [p for p in self.parameters() if p.requires_grad and torch.is_grad_enabled()]
        if trained:
            self._watch_parameters(trained)
        precise = at_least_float32(embeddings)
        if ref_emb is not None:
            ref_emb = precise if ref_emb is embeddings else at_least_float32(ref_emb)
        if trained and world_size() > 1:  # a rank with nothing to learn must still take part
            precise = precise + 0 * torch.stack([parameter.sum() for parameter in trained]).sum()
        with torch.autocast(embeddings.device.type, enabled=False):
            return super().forward(precise, labels, indices_tuple, ref_emb, ref_labels)
