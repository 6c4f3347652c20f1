"""Rewriting a classifier's checkpoint: its branches taken apart or grown, and its temperature."""

from dataclasses import replace
from typing import Any

import torch
from mmengine import Config
from torch import Tensor, nn

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import overridden
from ensemble_plugins.app.engine.config.stored import with_config
from ensemble_plugins.app.engine.job import Branches
from ensemble_plugins.app.jobs.classification.checkpoints import load_model, load_trained
from ensemble_plugins.app.jobs.classification.multi_label import fit_thresholds
from ensemble_plugins.classification import calibrate, extract_branch, wrap
from ensemble_plugins.core.calibration import fit_temperature
from ensemble_plugins.core.multi_label import as_single_label


def _has_branches(config: Any) -> bool:
    return bool((config["model"].get("ensemble") or {}).get("branch_after"))


def _weights(network: nn.Module) -> dict[str, Tensor]:
    return dict(network.state_dict(prefix="network."))


class TreeNets(Branches):
    def without(self, config: Config) -> Config:
        return (
            overridden(config, {"model": {"ensemble": None}}) if _has_branches(config) else config
        )

    def split(self, checkpoint: Checkpoint) -> list[Checkpoint]:
        if not _has_branches(checkpoint.config):
            return [checkpoint]
        tree, config = load_model(checkpoint).network, self.without(Config(checkpoint.config))
        branches = (extract_branch(tree, index) for index in range(tree.ensemble.settings.members))
        return [with_config(checkpoint, config, _weights(branch)) for branch in branches]

    def grow(self, checkpoint: Checkpoint, config: Config) -> Checkpoint:
        if not _has_branches(config):
            return checkpoint
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(config.randomness.seed)
            tree = wrap(load_model(checkpoint).network, **config.model.ensemble)
        return with_config(checkpoint, config, _weights(tree))


def calibrated(checkpoint: Checkpoint, given: float | list[Any]) -> Checkpoint:
    fitted = {}
    if not isinstance(given, float):
        logits, _, labels = map(torch.stack, zip(*(sample["row"] for sample in given), strict=True))
        given = fit_temperature(*as_single_label(logits, labels))
        if checkpoint.multi_label:
            thresholds = fit_thresholds(logits / given, labels)
            fitted["thresholds"] = dict(zip(checkpoint.classes, thresholds, strict=True))
    trained = load_trained(checkpoint)
    shape, seeded = trained.data_config["input_size"], torch.Generator().manual_seed(0)
    noise = torch.randn(1, *shape, generator=seeded), torch.zeros(1)
    calibrate(trained.network, [noise], temperature=given)
    content = {**checkpoint.content, "state_dict": _weights(trained.network)}
    return replace(checkpoint, content=content).with_meta(
        calibration={"temperature": given, **fitted}
    )
