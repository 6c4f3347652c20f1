"""``optim_wrapper.optimizer.lr="auto"``: a range test on the starting network and the data."""

import time
from dataclasses import replace
from typing import Any

import torch
from mmengine import Config
from mmengine.registry import DATASETS

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.checkpoints.load_from import matching
from ensemble_plugins.app.engine.config.editing import overridden, section
from ensemble_plugins.app.engine.config.errors import config_errors
from ensemble_plugins.app.engine.data.images import Normalise
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.timm_job import timm_job, trained_start
from ensemble_plugins.core.checks import check_weight
from ensemble_plugins.core.step_size import IMAGES, find_learning_rate
from ensemble_plugins.io.formats import network_prefix, weights_of
from ensemble_plugins.io.progress import say
from ensemble_plugins.io.weight_names import below

_DEFAULTS = {"factor": 2.5, "most": 1e-2, "new_layers": 1e-3}


def is_auto(config: Config) -> bool:
    return config.optim_wrapper.get("optimizer", {}).get("lr") == "auto"


def _backbone(run: Run, start: Checkpoint | None) -> tuple[Any, Any]:
    """Return the network from images to features, and the normalisation of its images."""
    job = timm_job(run.job, 'lr="auto"')
    if start is None:
        network = job.pretrained_network(run.config)
        if loaded := trained_start(run.config):
            wanted, weights = network.state_dict(), weights_of(loaded.content)
            weights = below(weights, network_prefix(weights, wanted))
            network.load_state_dict(
                {k: weights[k] for k in matching(weights, wanted)}, strict=False
            )
        return network, network.pretrained_cfg
    trained = job.as_teacher(start)
    return trained.network.requires_grad_(), trained.normalisation


def _range_test(run: Run, start: Checkpoint | None, factor: float, most: float) -> float:
    """The same for every arm and seed, since it sees the bare network and fixed images."""
    network, normalisation = _backbone(run, start)
    dataset = DATASETS.build({**run.config.train_dataloader.dataset, "bootstrap": None})
    rows = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0))[
        :IMAGES
    ].tolist()
    images = Normalise(normalisation).scale(torch.stack([*dataset.unaugmented(rows)]))
    batch = images, torch.tensor([dataset.labels[row] for row in rows])
    return find_learning_rate(network.to(run.device), [batch], factor=factor, most=most)


def with_learning_rate(run: Run, start: Checkpoint | None = None) -> Run:
    """Return the run with a number for its rate. The layers in ``custom_keys`` count as new."""
    if not is_auto(run.config):
        return run
    settings, started = section(run.config, "auto_lr", _DEFAULTS) or _DEFAULTS, time.monotonic()
    for key, value in settings.items():
        check_weight(f"auto_lr.{key}", value)
    if not settings["most"]:
        raise ValueError("auto_lr.most is the highest learning rate, and must be above 0")
    with config_errors(), torch.random.fork_rng([]):
        rate = _range_test(run, start, settings["factor"], settings["most"])
    say(f"learning rate: {rate:g}, from a range test", once=True)
    config = overridden(run.config, {"optim_wrapper": {"optimizer": {"lr": rate}}})
    groups = (config.optim_wrapper.get("paramwise_cfg") or {}).get("custom_keys") or {}
    for own in groups.values():
        if own.get("lr_mult", 0) >= 1:
            own["lr_mult"] = max(own["lr_mult"], settings["new_layers"] / rate)
    record = {"rate": rate, "seconds": time.monotonic() - started}
    return replace(run, config=config, notes={**run.notes, "learning_rate": record})
