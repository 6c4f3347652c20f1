"""Lets ``CrossBatchMemory`` take our losses. It accepts a fixed list of names, with no hook."""

from pytorch_metric_learning.losses import CrossBatchMemory


def allow_in_cross_batch_memory(*losses: type) -> None:
    names = [*CrossBatchMemory.supported_losses(), *(loss.__name__ for loss in losses)]
    CrossBatchMemory.supported_losses = staticmethod(lambda: list(names))
