"""Reading a timm model's inner values through hooks, so that its layers stay the stock ones."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from timm.data import resolve_model_data_config
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def copy_tensors(value: Any) -> Any:
    """A later layer may work in place."""
    return tree_map_only(Tensor, torch.clone, value)


class Tap:
    """A forward hook that keeps a module's inputs or outputs while it is open.

    It is an object and no closure, so that a deep copy of the model gets taps of its own.
    """

    def __init__(self, module: nn.Module, *, reads_input: bool = False) -> None:
        self.reads_input = reads_input
        self.values: list[Any] | None = None
        module.register_forward_hook(self)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if self.values is not None:
            self.values.append(args[0] if self.reads_input else copy_tensors(output))


def remove_hooks(model: nn.Module) -> None:
    """Remove this package's hooks, and leave the user's."""
    for module in model.modules():
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            for key, hook in list(hooks.items()):
                if (getattr(hook, "__module__", None) or "").startswith("ensemble_plugins."):
                    del hooks[key]
                    module._forward_hooks_with_kwargs.pop(key, None)


def model_name(model: nn.Module) -> str:
    return getattr(model, "pretrained_cfg", {}).get("architecture") or type(model).__name__


def find_layer(model: nn.Module, name: str) -> nn.Module:
    layers = dict(model.named_modules())
    if not name or name not in layers:
        hints = difflib.get_close_matches(name, layers) or list(dict(model.named_children()))
        raise ValueError(f"{model_name(model)} has no layer {name!r}: try {', '.join(hints)}")
    return layers[name]


def classifier_layers(model: Any) -> list[nn.Linear | nn.Conv2d]:
    """Return the linear maps that produce the logits: one, or two in a distilled model."""
    found = model.get_classifier() if hasattr(model, "get_classifier") else ()
    roots = found if isinstance(found, tuple | list) else [found]
    layers = [
        layer
        for root in roots
        if isinstance(root, nn.Module)
        for layer in root.modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        and layer.weight.shape[0] == model.num_classes
        and layer.weight[0].numel() == layer.weight.shape[1]
    ]
    if not layers:
        raise ValueError(
            f"{model_name(model)} has no linear classifier to split: "
            "give a timm classification model, created with num_classes above 0"
        )
    return layers


def channels_first(values: Any, *, channels_last: bool) -> Tensor:
    """Return a layer's output as ``(batch, channels, positions)``."""
    values = values[0] if isinstance(values, tuple | list) else values
    if channels_last or values.ndim == 3:  # tokens
        values = values.movedim(-1, 1)
    return values.reshape(*values.shape[:2], -1)


@contextmanager
def trial_run(model: nn.Module, *others: nn.Module) -> Iterator[Tensor]:
    """Yield an input for a pass that changes neither the model's statistics nor the seed."""
    everything = nn.ModuleList([model, *others])
    modes = {module: module.training for module in everything.modules()}
    size = resolve_model_data_config(model)["input_size"]
    images = torch.rand(1, *size, generator=torch.Generator().manual_seed(0))
    images = images.to(next(model.parameters()))
    everything.eval()
    try:
        with torch.random.fork_rng([images.device] if images.is_cuda else []):
            yield images
    finally:
        for module, mode in modes.items():
            module.training = mode
