"""The config key ``linear_probe``: a classifier fitted in closed form, before and after."""

from collections.abc import Iterator
from typing import Any

import torch
from mmengine.dist import get_dist_info
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch import Tensor

from ensemble_plugins.classification.ensemble.classifier_start import linear_probe
from ensemble_plugins.classification.ensemble.head import head_of, is_ensemble
from ensemble_plugins.core.checks import check_choice

_BATCH, _KEPT = 32, 0.5


def _batches(model: Any, dataset: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield this rank's share of the training images, as a test would see them."""
    rank, ranks = get_dist_info()
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
    for chunk in order[: len(order) // ranks * ranks].split(_BATCH * ranks):
        pixels = [*dataset.unaugmented(chunk.tolist())][rank::ranks]
        images, rows = model.data_preprocessor.scale(torch.stack(pixels)), chunk[rank::ranks]
        labels = torch.tensor([dataset.labels[row] for row in rows], device=images.device)
        paths = [str(dataset.samples[row].path) for row in rows]
        yield images, model.targets(images, labels, paths)[0]


@HOOKS.register_module()
class LinearProbeHook(Hook):
    priority = "LOW"  # after the average over time has replaced the weights

    def __init__(self, when: str) -> None:
        check_choice("linear_probe", when, ("before", "both"))
        self.when = when

    def _probe(self, runner: Runner, keep: float) -> None:
        model = runner.plain_model
        with runner.optim_wrapper.optim_context(model):  # in the precision of training
            linear_probe(model.network, _batches(model, runner.train_dataloader.dataset), keep)

    def before_train(self, runner: Runner) -> None:
        if runner.plain_model.has_new_classifier():
            self._probe(runner, 0)

    def after_train(self, runner: Runner) -> None:
        network = runner.plain_model.network
        is_tree = is_ensemble(network) and head_of(network).branches
        if self.when == "both" and runner.iter and not is_tree:
            self._probe(runner, _KEPT)
