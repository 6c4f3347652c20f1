"""``optim_wrapper.optimizer.lr="auto"``: a range test on the starting network and the data."""

import time
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from mmengine import Config
from mmengine.dist import broadcast_object_list
from mmengine.registry import DATASETS
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ensemble_plugins.core.checks import check_weight
from ensemble_plugins.core.step_size import for_weights_of, tolerated_step
from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.engine.checkpoints.load_from import matching
from ensemble_plugins.engine.config.editing import overridden, section
from ensemble_plugins.engine.config.errors import config_errors
from ensemble_plugins.engine.data.images import Normalise
from ensemble_plugins.engine.run import Run
from ensemble_plugins.engine.timm_job import timm_job
from ensemble_plugins.io.formats import network_prefix, weights_of
from ensemble_plugins.io.progress import say
from ensemble_plugins.io.weight_names import below

_DEFAULTS = {"factor": 2.5, "most": 1e-2, "new_layers": 1e-3}
_IMAGES, _LEAST = 48, 1e-6


def is_auto(config: Config) -> bool:
    return config.optim_wrapper.get("optimizer", {}).get("lr") == "auto"


def _backbone(run: Run, start: Checkpoint | None) -> tuple[Any, Any]:
    """Return the network from images to features, and the normalisation of its images."""
    job = timm_job(run.job, 'lr="auto"')
    if start is None:
        network = job.pretrained_network(run.config)
        if loaded := job.trained_start(run.config):
            wanted, weights = network.state_dict(), weights_of(loaded.content)
            weights = below(weights, network_prefix(weights, wanted))
            network.load_state_dict(
                {k: weights[k] for k in matching(weights, wanted)}, strict=False
            )
        return network, network.pretrained_cfg
    trained = job.as_teacher(start)
    if hasattr(trained.network, "reset_classifier"):
        trained.network.reset_classifier(0)
    return trained.network.requires_grad_(), trained.normalisation


def _range_test(run: Run, start: Checkpoint | None) -> float:
    """The same for every arm and seed, since it sees the bare network and fixed images."""
    torch.default_generator.manual_seed(0)
    network, normalisation = _backbone(run, start)
    network.to(run.device).eval()
    for layer in network.modules():
        layer.training = isinstance(layer, _BatchNorm)
    settings = {**run.config.train_dataloader.dataset, "bootstrap": None}
    dataset = DATASETS.build(settings)
    count = max(4, min(len(dataset), _IMAGES))
    rows = (torch.randperm(len(dataset)).tolist()[:count] * 4)[:count]
    pixels = torch.stack([*dataset.unaugmented(rows)])
    images = Normalise(normalisation).to(run.device).scale(pixels)
    labels = torch.tensor([dataset.labels[row] for row in rows], device=run.device)

    def features(batch: Tensor) -> Tensor:
        return network(batch).flatten(1)

    hidden = features(images[::2])
    classes = labels.shape[1] if labels.ndim > 1 else max(dataset.labels) + 1
    head = 0.01 * torch.randn(classes, hidden.shape[1])
    targets = labels[::2].to(hidden) if labels.ndim > 1 else labels[::2]
    loss = F.cross_entropy(F.linear(hidden, head.to(hidden)), targets)
    step = tolerated_step([*network.parameters()], loss, lambda: features(images[1::2]))
    return for_weights_of(network, step)


def find_learning_rate(run: Run, start: Checkpoint | None = None) -> Run:
    """Return the run with a number for its rate. The layers in ``custom_keys`` count as new."""
    if not is_auto(run.config):
        return run
    settings, started = section(run.config, "auto_lr", _DEFAULTS) or _DEFAULTS, time.monotonic()
    for key, value in settings.items():
        check_weight(f"auto_lr.{key}", value)
    if not settings["most"]:
        raise ValueError("auto_lr.most is the highest learning rate, and must be above 0")
    with config_errors(), torch.random.fork_rng([]):
        rates = [min(max(settings["factor"] * _range_test(run, start), _LEAST), settings["most"])]
    broadcast_object_list(rates)
    rate = float(f"{rates[0]:.2g}")
    say(f"learning rate: {rate:g}, from a range test")
    config = overridden(run.config, {"optim_wrapper": {"optimizer": {"lr": rate}}})
    groups = (config.optim_wrapper.get("paramwise_cfg") or {}).get("custom_keys") or {}
    for own in groups.values():
        if own.get("lr_mult", 0) >= 1:
            own["lr_mult"] = max(own["lr_mult"], settings["new_layers"] / rate)
    record = {"rate": rate, "seconds": time.monotonic() - started}
    return replace(run, config=config, notes={**run.notes, "learning_rate": record})
