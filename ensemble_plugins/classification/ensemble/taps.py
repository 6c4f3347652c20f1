"""Reading a timm model's inner values through hooks, so that its layers stay the stock ones."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from timm.layers import use_reentrant_ckpt
from timm.models import get_model_input_config
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ensemble_plugins.classification.ensemble import checkpointing
from ensemble_plugins.core.modes import forget_cached_weights

_PREFIX = "_ensemble_"


def copy_tensors(value: Any) -> Any:
    """A later layer may work in place."""
    return tree_map_only(Tensor, torch.clone, value)


class Hook:
    """A forward hook that acts for one pass, on the modules for which it was opened.

    What it knows of the pass is kept on the module. Each of ``nn.DataParallel``'s replicas then
    has its own, although they share their hooks.
    """

    def __init__(self, name: str) -> None:
        self.key: Any = _PREFIX + name

    def open(self, module: nn.Module, state: Any) -> None:
        # Modules get replaced, as by SyncBatchNorm's conversion. The fixed key lets several
        # threads hook the new one at once.
        if self.key not in module._forward_hooks:
            module._forward_hooks[self.key] = self
        module.__dict__[self.key] = state

    def close(self, module: nn.Module) -> None:
        module.__dict__[self.key] = None

    def act(self, state: Any, args: tuple[Any, ...], output: Any) -> Any:
        """Return a new output for the module, or None to leave it."""
        raise NotImplementedError

    def __call__(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        state = module.__dict__.get(self.key)
        return None if state is None else self.act(state, args, output)


class Record:
    """What one layer took or gave during a pass, once for each time that it ran."""

    def __init__(self, name: str, *, checkpointed: bool = False) -> None:
        self.name, self.checkpointed = name, checkpointed
        self.needs_gradient = checkpointed and torch.is_grad_enabled() and use_reentrant_ckpt()
        self.values: list[Any] = []

    def read(self) -> list[Any]:
        if not self.values:
            cause = ", or turn off gradient checkpointing, which can bypass a layer"
            raise ValueError(
                f"the layer {self.name!r} of this ensemble was not run: name another"
                + (cause if self.checkpointed else "")
            )
        return self.values


class Tap(Hook):
    """Keeps a module's inputs or outputs in a ``Record``."""

    def __init__(self, *, reads_input: bool) -> None:
        super().__init__("inputs" if reads_input else "outputs")
        self.reads_input = reads_input

    def act(self, state: Record, args: tuple[Any, ...], output: Any) -> None:
        if state.needs_gradient and not torch.is_grad_enabled():
            raise ValueError(
                f"reentrant gradient checkpointing hides the layer {state.name!r} from autograd, "
                "so this ensemble's loss would not reach it: unset TIMM_REENTRANT_CKPT, or call "
                "timm.layers.set_reentrant_ckpt(False)"
            )
        state.values.append(args[0] if self.reads_input else copy_tensors(output))


INPUTS, OUTPUTS = Tap(reads_input=True), Tap(reads_input=False)


class Taps:
    """The taps that are open for one pass."""

    def __init__(self, *, checkpointed: bool = False) -> None:
        self.checkpointed = checkpointed
        self.opened: list[tuple[Tap, nn.Module, Record]] = []

    def locate(self, model: nn.Module, name: str) -> nn.Module:
        """Return the module whose hooks will see the output of the layer ``name``."""
        layer = find_layer(model, name)
        return checkpointing.last_block(model, layer) if self.checkpointed else layer

    def open(self, tap: Tap, module: nn.Module, name: str) -> Record:
        for other_tap, other_module, record in self.opened:
            if other_tap is tap and other_module is module:
                return record
        record = Record(name, checkpointed=self.checkpointed)
        tap.open(module, record)
        self.opened.append((tap, module, record))
        return record

    def outputs(self, model: nn.Module, name: str) -> Record:
        return self.open(OUTPUTS, self.locate(model, name), name)

    def close(self) -> None:
        for tap, module, _ in self.opened:
            tap.close(module)


def remove_hooks(model: nn.Module) -> None:
    """Remove this package's hooks, and leave the user's."""
    for module in model.modules():
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            for key, hook in list(hooks.items()):
                if (getattr(hook, "__module__", None) or "").startswith("ensemble_plugins."):
                    del hooks[key]
                    module._forward_hooks_with_kwargs.pop(key, None)
        for name in [name for name in vars(module) if name.startswith(_PREFIX)]:
            del vars(module)[name]


def model_name(model: nn.Module) -> str:
    return getattr(model, "pretrained_cfg", {}).get("architecture") or type(model).__name__


def own_layer(model: nn.Module, name: str) -> nn.Module | None:
    """Return the layer of that name, without looking through a branch's stubs."""
    layer: nn.Module | None = model
    for part in name.split("."):
        layer = None if layer is None else layer._modules.get(part)
    return layer


def find_layer(model: nn.Module, name: str) -> nn.Module:
    if (layer := own_layer(model, name)) is None:
        names = dict(model.named_modules())
        hints = difflib.get_close_matches(name, names) or list(dict(model.named_children()))
        raise ValueError(f"{model_name(model)} has no layer {name!r}: try {', '.join(hints)}")
    return layer


def is_timm_model(model: nn.Module) -> bool:
    return hasattr(model, "get_classifier")


def _in_use(layer: Any) -> nn.Module:
    """Look through PEFT's ``modules_to_save``, which keeps the original beside its copies."""
    if "lora_A" in layer._modules:
        raise ValueError(
            "a classifier with a LoRA adapter cannot be split: move it from PEFT's "
            "target_modules to its modules_to_save"
        )
    if (copies := layer._modules.get("modules_to_save")) is None:
        return layer
    active = [copies[name] for name in layer.active_adapters if name in copies]
    return active[0] if active and not layer.disable_adapters else layer.original_module


def _layers_in_use(root: nn.Module) -> list[nn.Module]:
    root = _in_use(root)
    return [root, *(layer for child in root.children() for layer in _layers_in_use(child))]


def _last_linear(model: nn.Module) -> nn.Linear:
    """Return the classifier of a model that does not name it, such as torchvision's."""
    layer, parts = model, [part for name, part in model.named_children() if name != "ensemble"]
    while not isinstance(layer, nn.Linear) and parts:
        if next((part := parts.pop()).parameters(), None) is not None:
            layer = _in_use(part)
            parts = list(layer.children())
    if layer is model or not isinstance(layer, nn.Linear):
        raise ValueError(
            f"{model_name(model)} has no linear classifier to split: "
            "give a timm classifier, or a model whose last layer is an nn.Linear"
        )
    return layer


def classifier_layers(model: Any) -> list[nn.Linear | nn.Conv2d]:
    """Return the linear maps that produce the logits: one, or two in a distilled model."""
    if not is_timm_model(model):
        return [_last_linear(model)]
    found = model.get_classifier()
    roots = found if isinstance(found, tuple | list) else [found]
    layers = [
        layer
        for root in roots
        if isinstance(root, nn.Module)
        for layer in _layers_in_use(root)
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


def is_channels_last(model: nn.Module) -> bool:
    return getattr(model, "output_fmt", None) == "NHWC"


def channels_first(values: Any, *, channels_last: bool) -> Tensor:
    """Return a layer's output as ``(batch, channels, positions)``."""
    values = values[0] if isinstance(values, tuple | list) else values
    if channels_last or values.ndim == 3:  # tokens
        values = values.movedim(-1, 1)
    return values.reshape(*values.shape[:2], -1)


@contextmanager
def trial_run(model: nn.Module, *others: nn.Module) -> Iterator[Tensor]:
    """Yield an input for a pass that changes neither the model's statistics nor the seed.

    Gradient checkpointing is off meanwhile, so that every layer is called.
    """
    everything = nn.ModuleList([model, *others])
    switched_on = [
        (module, name, value)
        for module in everything.modules()
        for name in ("training", checkpointing.SWITCH)
        if (value := vars(module).get(name))
    ]
    size = get_model_input_config(model)["input_size"]
    images = torch.rand(1, *size, generator=torch.Generator().manual_seed(0))
    images = images.to(next(model.parameters()))
    everything.eval()
    for module, name, _ in switched_on:
        setattr(module, name, False)
    try:
        with torch.random.fork_rng([images.device] if images.is_cuda else []):
            yield images
    finally:
        forget_cached_weights(everything)
        for module, name, value in switched_on:
            setattr(module, name, value)
