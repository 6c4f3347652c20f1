"""Registers ``ensemble_<name>`` with timm, for each of its models and ours."""

from collections import deque
from collections.abc import Callable
from typing import Any

import timm
from timm.models import DefaultCfg, get_arch_pretrained_cfgs, model_entrypoint, register_model
from torch import nn

from ensemble_plugins.classification.ensemble.folding import wrap
from ensemble_plugins.classification.ensemble.settings import KEYWORDS
from ensemble_plugins.classification.host import cifar_models

PREFIX = "ensemble_"
CIFAR_MODELS = tuple(cifar_models.default_cfgs)
default_cfgs: dict[str, DefaultCfg] = {}  # register_model looks for this name


def _entrypoint(name: str) -> Callable[..., nn.Module]:
    def create(pretrained: bool = False, **kwargs: Any) -> nn.Module:
        settings = {key: kwargs.pop(key) for key in KEYWORDS if key in kwargs}
        probes = kwargs.pop("linear_probe", False)
        settings.setdefault("branch_init", "perturbed" if pretrained else "random")
        model = model_entrypoint(name)(pretrained=pretrained, **kwargs)
        if model.pretrained_cfg.get("architecture") == PREFIX + name:
            model.pretrained_cfg["architecture"] = name
        wrap(model, **settings).ensemble.awaits_probe = bool(probes)
        return model

    create.__name__ = PREFIX + name
    return create


def register_ensembles() -> None:
    for name in timm.list_models():
        if name.startswith(PREFIX) or timm.is_model(PREFIX + name):
            continue
        if cfgs := {k.partition(".")[2]: v for k, v in get_arch_pretrained_cfgs(name).items()}:
            default_cfgs[PREFIX + name] = DefaultCfg(tags=deque(cfgs), cfgs=cfgs)
        register_model(_entrypoint(name))
