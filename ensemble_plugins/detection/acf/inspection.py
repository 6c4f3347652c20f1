"""What a trained face detector has learnt: its blocks, its templates and its features."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.dist import all_gather_object, is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from ensemble_plugins.core.checks import check_count
from ensemble_plugins.core.grid import pool_blocks
from ensemble_plugins.detection.acf import pictures, shapes
from ensemble_plugins.detection.acf.channels import CHANNELS, FACE, WINDOW, ChannelSampler
from ensemble_plugins.detection.acf.detector import ACFDetector
from ensemble_plugins.detection.acf.loss import cell_scores
from ensemble_plugins.io.plots import PICTURES, save_plot

_MOST_FACES = 1000


def feature_correlation(features: Tensor) -> float:
    """Sum the absolute correlations between different channels, over the positions of a window.

    ``features`` is ``(windows, channels, rows, columns)``. A constant channel counts as 0.
    """
    by_position = features.flatten(2).permute(2, 1, 0)
    unit = torch.nn.functional.normalize(by_position - by_position.mean(2, keepdim=True), dim=2)
    return 2 * (unit @ unit.mT).triu(1).abs().sum().item()


def block_maps(detector: ACFDetector, windows: Tensor) -> Tensor:
    """Return the blocks' scores under each window's best template, ``(windows, side, side)``."""
    head, grid = detector.bbox_head, detector.grid
    cells = cell_scores(detector.extract_feat(windows)[-1], head.weight)
    best = (cells.sum((2, 3)) + head.bias).argmax(1)
    cells = cells[torch.arange(len(best)), best, None]
    # An export has no offsets, and its blocks share the bias equally.
    offsets, size = (
        (grid.offsets[0][best], grid.block_size) if grid else (0 * cells[:, 0, 0, :1], 2)
    )
    blocks = pool_blocks(cells, head.bias[best], offsets, size)
    return blocks.unflatten(1, (math.isqrt(blocks.shape[1]), -1))


@torch.enable_grad()
def preferred_inputs(detector: ACFDetector, steps: int = 100) -> Tensor:
    """Return the channels ``a`` that maximise each template's ``f(a) - |a|²``."""
    head = detector.bbox_head
    inputs = head.bias.new_zeros(len(head.bias), CHANNELS, WINDOW, WINDOW).requires_grad_()
    optimiser = torch.optim.Adam([inputs], lr=0.01, maximize=True)
    for _ in range(steps):
        objective = detector._forward(inputs).flatten(1).trace() - inputs.square().sum()
        (inputs.grad,) = torch.autograd.grad(objective, inputs)
        optimiser.step()
    return inputs.detach()


def _windows(image: ChannelSampler, faces: Tensor) -> Tensor:
    places = [[x, y, 2 * half / FACE, 0] for x, y, _, half, _ in faces.tolist() if half > 0]
    return image.cut(places, WINDOW, WINDOW)


@HOOKS.register_module()
class ACFInspectionHook(Hook):
    """After a test, draws into ``pictures/`` and adds ``feature_correlation`` to the metrics.

    Args:
        images: how many test images get their detections' block heat maps drawn.
    """

    priority = "ABOVE_NORMAL"  # before the metrics are logged

    def __init__(self, images: int = 12) -> None:
        check_count("images", images, 100)
        self.images = images
        self.faces: list[Tensor] = []
        self.examples: list[tuple[Tensor, Tensor, Tensor]] = []

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Sequence[Any] = ()
    ) -> None:
        detector = runner.model.module if runner.distributed else runner.model
        for pixels, sample in zip(data_batch["inputs"], outputs, strict=True):
            if sum(map(len, self.faces)) >= _MOST_FACES:
                return
            image = ChannelSampler(pixels.to(detector.bbox_head.bias.device))
            if "ellipses" in sample:
                faces = shapes.from_ellipses(torch.tensor(sample.ellipses))
            else:
                faces = shapes.from_boxes(sample.gt_instances.get("bboxes", torch.zeros(0, 4)))
            self.faces.append(_windows(image, faces).cpu())
            found = sample.pred_instances
            found = shapes.from_ellipses(found.ellipses[found.scores > 0.5])
            if len(found) and len(self.examples) < self.images:
                maps = block_maps(detector, _windows(image, found))
                self.examples.append((pixels.cpu(), found.cpu(), maps.cpu()))

    @torch.no_grad()
    def after_test_epoch(self, runner: Runner, metrics: Any = None) -> None:
        detector = runner.model.module if runner.distributed else runner.model
        windows = torch.cat([part for rank in all_gather_object(self.faces) for part in rank])
        examples, self.faces, self.examples = self.examples, [], []
        if len(windows) < 2:
            return
        windows = windows.to(detector.bbox_head.bias.device)
        metrics["feature_correlation"] = feature_correlation(detector.extract_feat(windows)[-1])
        if not is_main_process():
            return
        figures = {
            "block_scores": pictures.box_plots(block_maps(detector, windows).cpu()),
            "templates": pictures.templates(preferred_inputs(detector).cpu()),
            "heat_maps": pictures.heat_maps(examples, detector.bbox_head.side),
        }
        for name, figure in figures.items():
            if not save_plot(figure, path := Path(runner.work_dir, PICTURES, f"{name}.png")):
                warnings.warn(f"{path} may be yours, so it is not drawn again", stacklevel=1)
