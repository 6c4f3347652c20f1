"""Lets PML's loss wrappers take our losses. Each accepts a fixed list of names, with no hook."""

from pytorch_metric_learning.losses import CrossBatchMemory, SelfSupervisedLoss


def allow_in_wrappers(*losses: type) -> None:
    for wrapper in (CrossBatchMemory, SelfSupervisedLoss):
        names = [*wrapper.supported_losses(), *(loss.__name__ for loss in losses)]
        wrapper.supported_losses = staticmethod(names.copy)
