"""The loss on windows: the template's own, its blocks', and the same on hidden layers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ensemble_plugins.core.checks import check_choice, check_count, check_weight
from ensemble_plugins.core.grid import MARGIN_LOSSES, count_blocks, margin_loss, pool_blocks
from ensemble_plugins.detection.acf.network import ACFNet
from ensemble_plugins.detection.acf.templates import PoseTemplates


def cell_scores(features: Tensor, templates: Tensor) -> Tensor:
    """Return each position's share of each template's score, ``(n, poses, rows, columns)``."""
    by_position = features.permute(0, 2, 3, 1)[:, None].float()
    return (by_position * templates.permute(0, 2, 3, 1).contiguous()).sum(4)


class WindowLoss(nn.Module):
    """Holds all that only training needs. An export drops it.

    Args:
        weight: λ, the weight of the blocks' loss. With 0 there is no grid loss.
        block_size: the side of a block, in cells.
        loss: ``"hinge"`` or ``"logistic"``.
        deep_supervision: the weight of the same loss on each hidden layer, through templates
            of its own.
    """

    def __init__(
        self,
        network: ACFNet,
        poses: int,
        weight: float = 1.0,
        block_size: int = 2,
        loss: str = "hinge",
        deep_supervision: float = 0.0,
    ) -> None:
        super().__init__()
        check_weight("grid.weight", weight)
        check_weight("grid.deep_supervision", deep_supervision)
        check_count("grid.block_size", block_size, network.sides[-1])
        check_choice("grid.loss", loss, MARGIN_LOSSES)
        self.weight, self.block_size, self.kind = weight, block_size, loss
        self.hidden_weight = float(deep_supervision)
        hidden = list(zip(network.widths, network.sides, strict=True))[:-1]
        hidden = hidden if deep_supervision else []
        self.templates = nn.ParameterList(torch.zeros(poses, c, n, n) for c, n in hidden)
        self.biases = nn.ParameterList(torch.zeros(poses) for _ in hidden)
        sides = [network.sides[-1], *(side for _, side in hidden)]
        self.offsets = nn.ParameterList(
            torch.zeros(poses, count_blocks(side, side, block_size)) for side in sides
        )

    def _blocks(self, cells: Tensor, bias: Tensor, layer: int, chosen: Tensor) -> Tensor:
        # A product with a one-hot matrix, since the gradient of indexing is not repeatable.
        pick = F.one_hot(chosen, len(bias)).float()
        cells = (cells * pick[..., None, None]).sum(1, keepdim=True)
        return pool_blocks(cells, pick @ bias, pick @ self.offsets[layer], self.block_size)

    def _loss(self, blocks: Tensor, signs: Tensor) -> Tensor:
        whole = margin_loss(blocks.sum(1, keepdim=True), signs, self.kind)
        return (whole + self.weight * margin_loss(blocks, signs, self.kind)).mean()

    def forward(
        self, layers: list[Tensor], head: PoseTemplates, signs: Tensor, poses: Tensor
    ) -> dict[str, Tensor]:
        """``signs`` is ``(windows,)``, +1 for a face and -1 for background."""
        with torch.autocast(signs.device.type, enabled=False):
            cells = cell_scores(layers[-1], head.weight)
            chosen = head.assign(cells.detach().sum((2, 3)) + head.bias, poses)
            losses = {"loss_cls": self._loss(self._blocks(cells, head.bias, 0, chosen), signs)}
            for layer, templates in enumerate(self.templates):
                cells = cell_scores(layers[layer], templates)
                blocks = self._blocks(cells, self.biases[layer], layer + 1, chosen)
                losses[f"loss_layer{layer}"] = self.hidden_weight * self._loss(blocks, signs)
        return losses
