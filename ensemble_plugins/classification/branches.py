"""TreeNets: copies of a model that share everything up to a branching point.

A branch is a whole copy of the model, run by the model's own ``forward``, in which each shared
layer is a stub that repeats what the original just computed. No architecture needs code of its own.
"""

import copy
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ensemble_plugins.classification.taps import Tap, copy_tensors, find_layer, trial_run

_PERTURBATION = 0.02


class Replay(nn.Module):
    """Stands where a shared layer would be."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.source = (original,)  # in a tuple, so that its weights are not counted again
        self.tap: Tap | None = None
        self.calls = 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "source":
            return super().__getattr__(name)
        return getattr(self.source[0], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        assert self.tap is not None
        assert self.tap.values
        output = self.tap.values[self.calls]
        self.calls = (self.calls + 1) % len(self.tap.values)
        return copy_tensors(output)


def _shared_layers(model: nn.Module, branch_after: str) -> list[nn.Module]:
    """Return the outermost layers that have finished for good once ``branch_after`` has."""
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


def _share_unused_parameters(model: nn.Module, branches: nn.ModuleList, taps: list[Tap]) -> None:
    """Share what only feeds shared layers, such as a class token. A copy would never train."""
    for tap in taps:
        tap.values = []
    with trial_run(model, branches) as images, torch.enable_grad():
        model(images)
        output = branches[0](images)
    for tap in taps:
        tap.values = None
    own = {name: p for name, p in branches[0].named_parameters() if p.requires_grad}
    if not own:
        raise ValueError("no trainable layer follows branch_after: branch earlier")
    gradients = torch.autograd.grad(output.sum(), list(own.values()), allow_unused=True)
    for name in (name for name, gradient in zip(own, gradients, strict=True) if gradient is None):
        owner, _, attribute = name.rpartition(".")
        for branch in branches:
            setattr(branch.get_submodule(owner), attribute, model.get_parameter(name))


def grow_branches(
    model: nn.Module, count: int, branch_after: str, how: str
) -> tuple[nn.ModuleList, list[Tap]]:
    """Return ``count`` more branches, and the taps that must be open while they run."""
    stubs = {id(layer): Replay(layer) for layer in _shared_layers(model, branch_after)}
    branches = nn.ModuleList(copy.deepcopy(model, dict(stubs)) for _ in range(count))
    taps = []
    for stub in stubs.values():
        stub.tap = Tap(stub.source[0])
        taps.append(stub.tap)
    _initialise(branches, how)
    if branches and stubs:
        _share_unused_parameters(model, branches, taps)
    return branches, taps


def standalone(branch: nn.Module) -> nn.Module:
    """Return a copy of a branch with the shared layers in place of their stubs."""
    branch = copy.deepcopy(branch)
    for parent in list(branch.modules()):
        for name, child in list(parent._modules.items()):
            if isinstance(child, Replay):
                setattr(parent, name, child.source[0])
    return branch
