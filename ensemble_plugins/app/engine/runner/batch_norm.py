"""Measuring batch norm's statistics again, for weights that were averaged."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

from mmengine import Config, DefaultScope, MessageHub
from mmengine.dist import all_reduce
from torch.nn.modules.batchnorm import _BatchNorm

from ensemble_plugins.app.engine.job import Job
from ensemble_plugins.app.engine.runner.precision import training_precision
from ensemble_plugins.app.engine.runner.runner import QuietRunner
from ensemble_plugins.core.averaging import measure_statistics

BATCHES = 32


def refresh_statistics(job: Job, model: Any, config: Config) -> None:
    """Measure on training images, and leave every rank with the same statistics."""
    loader, mode = copy.deepcopy(job.batch_norm_loader(config))
    if (hub := MessageHub.get_current_instance()).get_info("iter") is None:
        hub.update_info("iter", 0)  # which YOLOX's resizing of batches reads

    def batches() -> Iterator[Any]:  # not built for a model without batch norm
        with DefaultScope.overwrite_default_scope(config.get("default_scope", "mmengine")):
            built = QuietRunner.build_dataloader(loader, seed=0)
        yield from islice(built, BATCHES)

    def run(batch: Any) -> None:
        model._run_forward(model.data_preprocessor(batch, mode == "loss"), mode)

    with training_precision(config, str(next(model.parameters()).device)):
        measure_statistics(model, batches(), run)
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and layer.track_running_stats:
            all_reduce(layer.running_mean, "mean")
            all_reduce(layer.running_var, "mean")
