"""The config key ``linear_probe``: a new classifier starts from a fit in closed form."""

from collections.abc import Iterator
from typing import Any

import torch
from mmengine.dist import get_dist_info
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch import Tensor

from ensemble_plugins.classification import linear_probe

_BATCH = 32


def _batches(model: Any, dataset: Any) -> Iterator[tuple[Tensor, Tensor, Tensor | None]]:
    """Yield this rank's share of the training images, as a test would see them."""
    rank, ranks = get_dist_info()
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))
    for chunk in order[: len(order) // ranks * ranks].split(_BATCH * ranks):
        pixels = [*dataset.unaugmented(chunk.tolist())][rank::ranks]
        images, rows = model.data_preprocessor.scale(torch.stack(pixels)), chunk[rank::ranks]
        labels = torch.tensor([dataset.labels[row] for row in rows], device=images.device)
        ids = dataset.ids and [dataset.ids.get(dataset.samples[row].path, 0) for row in rows]
        yield images, labels, torch.tensor(ids, device=images.device) if ids else None


@HOOKS.register_module()
class LinearProbeHook(Hook):
    def before_train(self, runner: Runner) -> None:
        if (model := runner.plain_model).has_new_classifier():
            batches = _batches(model.train(), runner.train_dataloader.dataset)
            with runner.optim_wrapper.optim_context(model):  # in the precision of training
                linear_probe(model.network, batches, multi_label=model.multi_label)
