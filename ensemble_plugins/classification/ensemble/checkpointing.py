"""Living with timm's gradient checkpointing.

It runs a stage's blocks without calling the stage, so the stage's hooks stay silent. And it runs
each segment again in the backward pass, when our hooks must do just what they did the first time.
"""

from collections.abc import Callable

from torch import Tensor, nn
from torch.autograd import Variable

SWITCH = "grad_checkpointing"


def is_on(model: nn.Module) -> bool:
    return any(getattr(module, SWITCH, False) for module in model.modules())


def copy_switches(model: nn.Module, branch: nn.Module) -> None:
    """Checkpoint a branch like its model, whose ``set_grad_checkpointing`` knows of no branch."""
    for name, module in branch.named_modules():
        if hasattr(module, SWITCH):
            wanted = getattr(model.get_submodule(name), SWITCH)
            if getattr(module, SWITCH) != wanted:
                setattr(module, SWITCH, wanted)


def last_block(model: nn.Module, layer: nn.Module) -> nn.Module:
    """Return the innermost module whose output is the layer's, and which runs nowhere else."""
    while isinstance(layer, nn.Sequential) and type(layer).forward is nn.Sequential.forward:
        places = [module for _, module in model.named_modules(remove_duplicate=False)]
        if not len(layer) or places.count(layer[-1]) > 1:
            break
        layer = layer[-1]
    return layer


def during_backward(output: Tensor, start: Callable[[], None], stop: Callable[[], None]) -> None:
    """Call ``start`` when a backward pass reaches ``output``, and ``stop`` when that pass ends.

    Autograd undoes one forward pass before it begins on an earlier one, so what ``start`` sets
    holds for the segments that led to ``output``.
    """

    def reached(gradient: Tensor) -> None:
        start()
        Variable._execution_engine.queue_callback(stop)

    if output.requires_grad:
        output.register_hook(reached)
