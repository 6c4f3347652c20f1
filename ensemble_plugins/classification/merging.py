"""Classification, as merging sees it. ``engine/merger.py`` says what each function is for."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine import Config
from torch import Tensor, nn

from ensemble_plugins.classification.adoption import adopt
from ensemble_plugins.classification.distillation import Teachers
from ensemble_plugins.classification.folding import extract_branch, wrap
from ensemble_plugins.classification.head import head_of, is_ensemble
from ensemble_plugins.classification.model import TimmClassifier
from ensemble_plugins.classification.taps import classifier_layers
from ensemble_plugins.core.calibration import fit_temperature
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.config import overridden
from ensemble_plugins.engine.merger import described
from ensemble_plugins.engine.networks import without_sources

__all__ = ["adopt", "branch_out", "branches_of", "calibrate", "combine", "model_of", "teach"]
__all__ += ["without_branches"]


def model_of(checkpoint: Checkpoint) -> TimmClassifier:
    settings = without_sources(checkpoint.config["model"])
    del settings["type"]
    settings.setdefault("image_size", checkpoint.config["test_dataloader"]["dataset"]["size"])
    if stored := checkpoint.meta.get("preprocessing"):
        settings["model_kwargs"].setdefault("pretrained_cfg_overlay", {}).update(stored)
    model = TimmClassifier(**settings)
    checkpoint.load_into(model)
    return model.eval()


def combine(outputs: Sequence[list[Any]]) -> list[Any]:
    combined = []
    for samples in zip(*outputs, strict=True):
        members = torch.stack([sample["row"][0] for sample in samples])
        combined.append({"row": (members.mean(0), members, samples[0]["row"][2])})
    return combined


def teach(student: TimmClassifier, teachers: Sequence[TimmClassifier], **settings: float) -> None:
    networks, sizes = [t.network for t in teachers], [t.image_size for t in teachers]
    student.teachers = (Teachers(student.network, networks, sizes=sizes, **settings),)


def _has_branches(config: Any) -> bool:
    return bool((config["model"].get("ensemble") or {}).get("branch_after"))


def without_branches(config: Config) -> Config:
    return overridden(config, {"model": {"ensemble": None}}) if _has_branches(config) else config


def _weights(network: nn.Module) -> dict[str, Tensor]:
    return dict(network.state_dict(prefix="network."))


def branches_of(checkpoint: Checkpoint) -> list[Checkpoint]:
    if not _has_branches(checkpoint.config):
        return [checkpoint]
    tree, config = model_of(checkpoint).network, without_branches(Config(checkpoint.config))
    branches = (extract_branch(tree, index) for index in range(1 + len(head_of(tree).branches)))
    return [described(checkpoint, config, _weights(branch)) for branch in branches]


def branch_out(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    if not _has_branches(config):
        return checkpoint
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.randomness.seed)
        tree = wrap(model_of(checkpoint).network, **config.model.ensemble)
    return described(checkpoint, config, _weights(tree))


@torch.no_grad()
def calibrate(checkpoint: Checkpoint, given: float | list[Any]) -> Checkpoint:
    if not isinstance(given, float):
        logits, _, labels = map(torch.stack, zip(*(sample["row"] for sample in given), strict=True))
        given = fit_temperature(logits, labels)
    network = model_of(checkpoint).network
    branches = [network, *(head_of(network).branches if is_ensemble(network) else ())]
    for branch in branches:
        for parameter in (p for layer in classifier_layers(branch) for p in layer.parameters()):
            parameter.div_(given)
    meta = {**checkpoint.meta, "calibration": {"temperature": given}}
    return Checkpoint(
        checkpoint.path, {**checkpoint.content, "meta": meta, "state_dict": _weights(network)}
    )
