"""The frozen start of a backbone, whose output need only be computed once for each image."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from ensemble_plugins.retrieval import MultiDepthTrunk
from ensemble_plugins.retrieval.network import block_names


class FrozenPrefix:
    """Freezes all but the backbone's last ``trained_blocks`` blocks and what follows them."""

    def __init__(self, trunk: MultiDepthTrunk, trained_blocks: int) -> None:
        blocks, backbone = block_names(trunk.backbone), trunk.backbone
        if trained_blocks not in range(len(blocks)):
            raise ValueError(
                f"trained_blocks must be below the backbone's {len(blocks)} blocks, or None to "
                f"train everything, got {trained_blocks!r}"
            )
        last = blocks[-1 - trained_blocks]
        names = [name for name, _ in backbone.named_parameters()]
        end = max(index for index, name in enumerate(names) if name.startswith(f"{last}."))
        for name in names[: end + 1] if trained_blocks else names:
            backbone.get_parameter(name).requires_grad_(False)
        # A member may read an even earlier layer, which must then still be run.
        order = [name for name, _ in backbone.named_modules()]
        self.layer = backbone.get_submodule(min([last, *trunk.layers], key=order.index))
        inside = max(i for i, name in enumerate(order) if f"{name}.".startswith(f"{last}."))
        # Without the modules around the last frozen block, which run later layers too.
        before = [name for name in order[1 : inside + 1] if not last.startswith(f"{name}.")]
        self.modules = [backbone.get_submodule(name) for name in before]

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        outputs: list[Tensor] = []

        def keep(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
            outputs.append(output.to("cpu", copy=True))

        with self.layer.register_forward_hook(keep):
            yield outputs

    @contextmanager
    def replaying(self, outputs: Tensor) -> Iterator[None]:
        """Make the backbone continue from ``outputs``, whatever single image it is given.

        This uses the model's own ``forward``, so no architecture needs code of its own.
        """
        with self.layer.register_forward_hook(lambda *call: outputs.to(call[2], copy=True)):
            yield
