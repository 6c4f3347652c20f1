"""Running a network in eval mode without leaving a trace in it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


def forget_cached_weights(network: nn.Module) -> None:
    """Empty the caches in which LeViT, TinyViT and their kin keep attention biases in eval mode.

    timm empties them in ``train()``, but not when other weights are loaded.
    """
    for module in network.modules():
        if vars(module).get("attention_bias_cache"):
            vars(module)["attention_bias_cache"] = {}


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Switch to eval mode without gradients, and then give each layer its own mode back."""
    modes = {module: module.training for module in network.modules()}
    try:
        with torch.no_grad():
            network.eval()
            yield
    finally:
        forget_cached_weights(network)
        for module, mode in modes.items():
            module.training = mode
