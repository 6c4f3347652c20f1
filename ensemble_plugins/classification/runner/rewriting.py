"""Rewriting a classifier's checkpoint: its branches taken apart or grown, and its temperature."""

from dataclasses import replace
from typing import Any

import torch
from mmengine import Config
from torch import Tensor, nn

from ensemble_plugins.classification.ensemble.folding import extract_branch, wrap
from ensemble_plugins.classification.ensemble.head import head_of, is_ensemble, member_outputs
from ensemble_plugins.classification.ensemble.taps import classifier_layers, model_name, own_layer
from ensemble_plugins.classification.runner.checkpoints import load_model, load_trained
from ensemble_plugins.classification.runner.multi_label import fit_thresholds
from ensemble_plugins.core.calibration import fit_temperature
from ensemble_plugins.core.multi_label import as_single_label
from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.engine.config.editing import overridden
from ensemble_plugins.engine.config.stored import described


def _has_branches(config: Any) -> bool:
    return bool((config["model"].get("ensemble") or {}).get("branch_after"))


def without_branches(config: Config) -> Config:
    return overridden(config, {"model": {"ensemble": None}}) if _has_branches(config) else config


def _weights(network: nn.Module) -> dict[str, Tensor]:
    return dict(network.state_dict(prefix="network."))


def split_branches(checkpoint: Checkpoint) -> list[Checkpoint]:
    if not _has_branches(checkpoint.config):
        return [checkpoint]
    tree, config = load_model(checkpoint).network, without_branches(Config(checkpoint.config))
    branches = (extract_branch(tree, index) for index in range(1 + len(head_of(tree).branches)))
    return [described(checkpoint, config, _weights(branch)) for branch in branches]


def grow_branches(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    if not _has_branches(config):
        return checkpoint
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.randomness.seed)
        tree = wrap(load_model(checkpoint).network, **config.model.ensemble)
    return described(checkpoint, config, _weights(tree))


def _logit_layers(network: Any) -> set[nn.Module]:
    """Return the layers whose outputs add up to the logits. VOLO's include its ``aux_head``."""
    names = network.pretrained_cfg.get("classifier") or ()
    named = (own_layer(network, name) for name in ([names] if isinstance(names, str) else names))
    return {*classifier_layers(network), *(m for m in named if isinstance(m, nn.Linear))}


def _divide_logits(network: Any, temperature: float, input_size: tuple[int, ...]) -> None:
    def logits() -> Tensor:
        return member_outputs(network, images).members if is_ensemble(network) else network(images)

    images = torch.randn(1, *input_size, generator=torch.Generator().manual_seed(0))
    expected = logits() / temperature
    branches = [network, *(head_of(network).branches if is_ensemble(network) else ())]
    for parameter in {
        p for b in branches for layer in _logit_layers(b) for p in layer.parameters()
    }:
        parameter.div_(temperature)
    if (logits() - expected).abs().max() > 1e-3 * expected.abs().max():
        raise ValueError(
            f"the logits of {model_name(network)} are not linear in its classifier, so it cannot "
            "hold a temperature: pass --cfg-options calibrate=False"
        )


@torch.no_grad()
def calibrate(checkpoint: Checkpoint, given: float | list[Any]) -> Checkpoint:
    fitted = {}
    if not isinstance(given, float):
        logits, _, labels = map(torch.stack, zip(*(sample["row"] for sample in given), strict=True))
        given = fit_temperature(*as_single_label(logits, labels))
        if checkpoint.multi_label:
            thresholds = fit_thresholds(logits / given, labels)
            fitted["thresholds"] = dict(zip(checkpoint.classes, thresholds, strict=True))
    trained = load_trained(checkpoint)
    _divide_logits(trained.network, given, trained.data_config["input_size"])
    content = {**checkpoint.content, "state_dict": _weights(trained.network)}
    return replace(checkpoint, content=content).with_meta(
        calibration={"temperature": given, **fitted}
    )
