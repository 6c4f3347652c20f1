"""Rounds of hard-negative mining."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner, set_random_seed
from torch import Tensor

from ensemble_plugins.core.checks import check_count, check_counts
from ensemble_plugins.detection.acf import shapes
from ensemble_plugins.detection.acf.batches import FaceWindows, faces_of, is_background, sampler_of
from ensemble_plugins.detection.acf.detector import ACFDetector
from ensemble_plugins.detection.acf.pyramid import Pyramid
from ensemble_plugins.io.progress import track

_SCALES_PER_OCTAVE = 2  # from a random start: more images are worth more than more scales


@torch.no_grad()
def hard_negatives(
    detector: ACFDetector, record: dict[str, Any], min_face: float, most: int
) -> tuple[Tensor, Tensor]:
    """Return an image's best-scoring background windows, no two alike, and their scores."""
    image = sampler_of(record, detector.bbox_head.bias.device)
    pyramid = Pyramid(image, min_face, _SCALES_PER_OCTAVE)
    scores = detector.scan(pyramid).amax(0)
    rows, columns = pyramid.best(scores, -math.inf, 40 * most)
    windows = pyramid.faces(rows, columns)
    free = is_background(windows, faces_of(record).to(image.device))
    kept = shapes.suppress(shapes.to_boxes(windows[free]), 0.7, most)
    rows, columns = rows[free][kept], columns[free][kept]
    return pyramid.windows(rows, columns).bfloat16(), scores[rows, columns]


@HOOKS.register_module()
class HardNegativeMiningHook(Hook):
    """Adds the background that the detector takes most for faces to its ``FaceWindows``.

    Args:
        epochs: a round follows each of these many epochs.
        negatives: how many windows a round adds.
        images: how many images a round searches. Rounds take the images in turn.
        min_face: the smallest face to search for, in pixels. Below about 50, FDDB's unlabelled
            faces would be collected as background.
    """

    def __init__(
        self,
        epochs: Sequence[int] = (1, 2, 3),
        negatives: int = 10_000,
        images: int = 700,
        min_face: int = 52,
    ) -> None:
        self.epochs = check_counts("epochs", epochs)
        for name, count in {"negatives": negatives, "images": images, "min_face": min_face}.items():
            check_count(name, count)
        self.negatives, self.images, self.min_face = negatives, images, min_face
        # A checkpoint keeps each round's weights, which are far smaller than the windows they
        # found. A resumed run mines again with them.
        self.miners: list[dict[str, Tensor]] = []
        self.rounds_done = 0

    def before_train_epoch(self, runner: Runner) -> None:
        windows = runner.train_dataloader.dataset
        if not isinstance(windows, FaceWindows) or runner.train_dataloader.persistent_workers:
            raise ValueError("mining needs a FaceWindows data set, and persistent_workers=False")
        model = runner.model.module if runner.distributed else runner.model
        if runner.epoch in self.epochs:
            self.miners.append(copy.deepcopy(model.state_dict()))
        for weights in self.miners[self.rounds_done :]:
            miner = copy.deepcopy(model).eval()
            miner.load_state_dict(weights)
            self.mine(miner, windows, runner.seed)

    def mine(self, detector: ACFDetector, windows: FaceWindows, seed: int) -> None:
        """Run the next round."""
        order = np.random.default_rng(seed).permutation(windows.background_count)
        count = min(self.images, len(order))
        images = np.roll(order, -self.rounds_done * count)[:count].tolist()
        self.rounds_done += 1
        set_random_seed((seed + self.rounds_done) % 2**31)  # the source's pipeline may draw too
        most, found = math.ceil(2 * self.negatives / count), []
        for index in track(images, f"mine round {self.rounds_done}", count):
            min_face = self.min_face * 2 ** (torch.rand(()).item() / _SCALES_PER_OCTAVE)
            found.append(hard_negatives(detector, windows.background(index), min_face, most))
        hard, scores = map(torch.cat, zip(*found, strict=True))
        windows.add_negatives(hard[scores.topk(min(self.negatives, len(scores))).indices])

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if "optimizer" in checkpoint:
            checkpoint["miners"] = self.miners

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if runner._resume:
            self.miners = list(checkpoint.get("miners", ()))
