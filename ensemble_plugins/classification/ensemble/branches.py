"""TreeNets: copies of a model that share everything up to a branching point.

A branch is a whole copy of the model, run by the model's own ``forward``, in which each shared
layer is a stub that repeats what the original just computed. No architecture needs code of its own.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ensemble_plugins.classification.ensemble import checkpointing
from ensemble_plugins.classification.ensemble.taps import (
    Record,
    Taps,
    copy_tensors,
    find_layer,
    own_layer,
    trial_run,
)

_PERTURBATION = 0.02


class Replay(nn.Module):
    """Stands where a shared layer would be."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.source = (original,)  # in a tuple, so that its weights are not counted again
        self.give(None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "source":
            return super().__getattr__(name)
        return getattr(self.source[0], name)

    def __iter__(self) -> Iterator["Replay"]:
        """Gradient checkpointing runs a stage block by block. This one has a single block."""
        yield self

    def give(self, record: Record | None, *, recomputing: bool = False) -> None:
        self._record, self._recomputing, self._calls = record, recomputing, 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._record is None:
            raise ValueError("a branch runs only inside its TreeNet: take it with extract_branch")
        values = self._record.read()
        if self._recomputing and len(values) > 1:
            raise ValueError(
                f"the shared layer {self._record.name!r} runs several times, and gradient "
                "checkpointing does not say which call it recomputes: branch after a whole block"
            )
        output = values[self._calls]
        self._calls = (self._calls + 1) % len(values)
        return copy_tensors(output)


Shared = list[tuple[Replay, Record]]


def _give(shared: Shared, *, recomputing: bool = False) -> None:
    for stub, record in shared:
        stub.give(record, recomputing=recomputing)


def _take_back(shared: Shared) -> None:
    for stub, _ in shared:
        stub.give(None)


class Branches(nn.ModuleList):
    """Every member but the first, which is the model itself."""

    shared_layers: tuple[str, ...] = ()
    """Names, because a layer may be replaced later: by SyncBatchNorm, or a frozen batch norm."""
    shared_parameters: tuple[str, ...] = ()

    def tap(self, model: nn.Module, taps: Taps) -> Shared:
        """Before the model runs, tap each layer that a stub will repeat."""
        shared = []
        for name in self.shared_layers:
            stub, layer = own_layer(self[0], name), find_layer(model, name)
            if isinstance(stub, Replay):  # unless reparameterising put a layer in its place
                if stub.source[0] is not layer:
                    stub.source = (layer,)
                shared.append((stub, taps.outputs(model, name)))
        return shared

    def run(
        self, shared: Shared, args: tuple[Any, ...], kwargs: dict[str, Any], *, checkpointed: bool
    ) -> list[Tensor]:
        """After the model has run on these arguments, return each branch's logits."""
        _give(shared)
        try:
            outputs = [branch(*args, **kwargs) for branch in self]
        finally:
            _take_back(shared)
        for output in outputs if checkpointed else ():
            start = partial(_give, shared, recomputing=True)
            checkpointing.during_backward(output, start, partial(_take_back, shared))
        return outputs

    def standalone(self, model: nn.Module, index: int) -> nn.Module:
        """Return a copy of a branch, with the model's shared layers in place of their stubs."""
        copies: dict[int, Any] = {}
        for name in self.shared_layers:
            stub = own_layer(self[index], name)
            copies[id(stub)] = copy.deepcopy(find_layer(model, name), copies)
        return copy.deepcopy(self[index], copies)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # A shared parameter is stored once for each branch too. The model's own, which is loaded
        # first, is the one that counts: a checkpoint may hold copies that no pass ever read.
        for number, branch in enumerate(self):
            for name in self.shared_parameters:
                if (key := f"{prefix}{number}.{name}") in state:
                    state[key] = branch.get_parameter(name)
        super()._load_from_state_dict(state, prefix, *args)


def _layer_name(model: nn.Module, place: str) -> str:
    """Find "early" or "late" in timm's list of the model's stages, unless a layer has that name."""
    names = dict(model.named_modules())
    if place in names or place not in ("early", "late"):
        return place
    stages = [stage["module"] for stage in getattr(model, "feature_info", ())]
    stages = [name for name in stages if name and name in names]
    position = len(stages) // 4 if place == "early" else 3 * (len(stages) - 1) // 4
    return stages[position] if stages else "input"


def _shared_layers(model: nn.Module, branch_after: str) -> list[nn.Module]:
    """Return the outermost layers that have finished for good once ``branch_after`` has."""
    branch_after = _layer_name(model, branch_after)
    if branch_after == "input":
        return []
    last_layer = find_layer(model, branch_after)
    order: list[nn.Module] = []
    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.enter_context(module.register_forward_hook(lambda m, *_: order.append(m)))
        model(stack.enter_context(trial_run(model)))
    finished = defaultdict(lambda: len(order), {m: step for step, m in enumerate(order)})
    steps = [finished[module] for module in last_layer.modules() if module in finished]
    if not steps:
        raise ValueError(f"the layer {branch_after!r} is never run: branch after another")

    def outermost(parent: nn.Module) -> list[nn.Module]:
        groups = ([m] if finished[m] <= max(steps) else outermost(m) for m in parent.children())
        return [module for group in groups for module in group]

    return list(dict.fromkeys(outermost(model)))


@torch.no_grad()
def _initialise(branch: nn.Module, how: str) -> None:
    for weight in (parameter for parameter in branch.parameters() if parameter.ndim > 1):
        if how == "random":  # shuffling redraws the weights from whatever scheme drew them
            weight.copy_(weight.flatten()[torch.randperm(weight.numel())].view(weight.shape))
        elif how == "perturbed":  # exact copies would get equal gradients for ever
            weight.mul_(1 + _PERTURBATION * torch.randn_like(weight))


def _unused_parameters(model: nn.Module, branches: Branches) -> tuple[str, ...]:
    """Name what only feeds shared layers, such as a class token, whether frozen or not."""
    own = {name: p for name, p in branches[0].named_parameters() if p.is_floating_point()}
    if not any(parameter.requires_grad for parameter in own.values()):
        raise ValueError("no trainable layer follows branch_after: branch earlier")
    frozen = [
        parameter.requires_grad_() for parameter in own.values() if not parameter.requires_grad
    ]
    with trial_run(model, branches) as images, torch.enable_grad(), closing(Taps()) as taps:
        shared = branches.tap(model, taps)
        model(images)
        _give(shared)
        total = branches[0](images).sum()
        _take_back(shared)
    gradients = torch.autograd.grad(total, list(own.values()), allow_unused=True)
    for parameter in frozen:
        parameter.requires_grad_(False)
    return tuple(name for name, gradient in zip(own, gradients, strict=True) if gradient is None)


def grow_branches(model: nn.Module, count: int, branch_after: str, how: str) -> Branches:
    """Return ``count`` more branches."""
    layers = _shared_layers(model, branch_after)
    stubs = {id(layer): Replay(layer) for layer in layers}
    branches = Branches(copy.deepcopy(model, dict(stubs)) for _ in range(count))
    _initialise(branches, how)
    if stubs:
        names = {layer: name for name, layer in branches[0].named_modules()}
        branches.shared_layers = tuple(names[stub] for stub in stubs.values() if stub in names)
        # A copy of these would never train, and would make an extracted branch wrong.
        branches.shared_parameters = _unused_parameters(model, branches)
    for name in branches.shared_parameters:
        owner, _, attribute = name.rpartition(".")
        for branch in branches:
            setattr(branch.get_submodule(owner), attribute, model.get_parameter(name))
    return branches
