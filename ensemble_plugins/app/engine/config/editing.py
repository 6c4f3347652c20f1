"""Deriving one config from another."""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmengine import Config

from ensemble_plugins.core.checks import check_choice

DELETE = "_delete_"


def overridden(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Return a copy with nested ``overrides`` merged in. The value ``"_delete_"`` drops a key."""

    def merge(target: Any, changes: Mapping[str, Any]) -> None:
        for key, value in changes.items():
            if value == DELETE:
                target.pop(key, None)
            elif isinstance(value, dict) and isinstance(target.get(key), dict):
                merge(target[key], value)
            else:
                target[key] = copy.deepcopy(value)

    config = copy.deepcopy(config)
    merge(config, overrides)
    return config


def baseline_of(config: Config) -> Config:
    """Return the config of the single stock model."""
    return overridden(
        overridden(config, dict.fromkeys(("merge", "teachers", "unlabelled"), DELETE)),
        config.get("baseline") or {},
    )


def nested_dicts(node: Any) -> Iterator[dict[str, Any]]:
    """Yield every dictionary inside a config value, outermost first."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for item in node:
            yield from nested_dicts(item)


def shortened(config: Config, share: float) -> Config:
    """Return the config with ``share`` of its epochs or steps, and its schedule scaled to fit."""
    config = overridden(config, {})
    by_epoch = "max_epochs" in config.train_cfg
    key = "max_epochs" if by_epoch else "max_iters"

    def scaled(value: int) -> int:
        return max(1, round(share * value)) if value and share else 0

    config.train_cfg[key] = scaled(config.train_cfg[key])
    if not share:  # the model is only built and initialised
        return overridden(config, {"param_scheduler": None, "ema": None, "validate": None})
    schedulers = config.get("param_scheduler") or []
    for scheduler in [schedulers] if isinstance(schedulers, dict) else schedulers:
        if share != 1 and scheduler.get("by_epoch", True) == by_epoch:
            for name in scheduler.keys() & {"begin", "end", "T_max", "step_size"}:
                scheduler[name] = scaled(scheduler[name])
            if "milestones" in scheduler:
                scheduler["milestones"] = [*map(scaled, scheduler["milestones"])]
            if "end" in scheduler:
                scheduler["end"] = max(scheduler["end"], scheduler.get("begin", 0) + 1)
            elif scheduler.get("begin"):
                scheduler["begin"] = min(scheduler["begin"], config.train_cfg[key] - 1)
    return config


def loader_nodes(config: Config) -> Iterator[dict[str, Any]]:
    """Yield every dictionary inside the config's three loaders."""
    return nested_dicts([config.get(f"{part}_dataloader") for part in ("train", "val", "test")])


def data_roots(config: Config) -> set[Any]:
    """Return the ``data_root`` of every data set that has the key."""
    return {node["data_root"] for node in loader_nodes(config) if "data_root" in node}


def set_data_root(config: Config, data: Path) -> None:
    """Point every data set, and every evaluator that reads a file under the old root, at it."""
    if not data.exists():
        raise FileNotFoundError(f"no data at {data}: check --data")
    old, config.data_root = config.get("data_root"), str(data.resolve())
    for node in loader_nodes(config):
        if "data_root" in node:
            node["data_root"] = config.data_root
    for stage in ("train", "val", "test"):
        for node in nested_dicts(config.get(f"{stage}_evaluator")):
            if old and Path(node.get("ann_file") or "").is_relative_to(old):
                node["ann_file"] = str(config.data_root / Path(node["ann_file"]).relative_to(old))


def section(config: Config, key: str, defaults: dict[str, Any]) -> dict[str, Any] | None:
    """Return the settings under a key that is True, off, or a dict of some of ``defaults``."""
    if (given := config.get(key)) is None or given is False:
        return None
    if given is not True and not isinstance(given, dict):
        raise ValueError(f"{key} must be True, None or a dict, got {given!r}")
    for name in (settings := {**defaults, **({} if given is True else given)}):
        check_choice(f"key of {key}", name, defaults)
    return settings
