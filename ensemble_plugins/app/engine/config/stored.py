"""The config inside a checkpoint, read without running anything that it names."""

import copy
from typing import Any

from mmengine import Config, registry

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint, config_text
from ensemble_plugins.app.engine.config.editing import nested_dicts

_KEYS = (
    *("amp", "calibrate", "data_root", "default_scope", "ema", "job", "merge", "metric"),
    *("optim_wrapper", "param_scheduler", "randomness", "test_cfg", "train_cfg"),
    *("train_dataloader", "val_dataloader", "test_dataloader", "val_evaluator", "test_evaluator"),
)
# With these mmengine imports a package, writes a file or reaches a server.
_DROPPED = ("_scope_", "backend_args", "collect_dir", "file_client_args", "outfile_prefix")


def _registered() -> set[str]:
    roots = [item for item in vars(registry).values() if isinstance(item, registry.Registry)]
    everywhere = [*roots, *(child for root in roots for child in root.children.values())]
    return {"default_collate", "pseudo_collate"}.union(*(item.module_dict for item in everywhere))


def recipe_of(checkpoint: Checkpoint, job: str) -> Config:
    """Return the config that trained ``checkpoint``, with only components that are registered."""
    stored = copy.deepcopy(checkpoint.config)
    settings = {key: stored[key] for key in _KEYS if key in stored}
    settings.get("optim_wrapper", {})["type"] = "OptimWrapper"  # `amp` decides again
    known, scope = _registered(), settings.get("default_scope", "mmengine")
    for node in [*nested_dicts(settings), {"type": stored["model"]["type"]}]:
        for key in _DROPPED:
            node.pop(key, None)
        name = str(node.get("type", "default_collate")).removeprefix("mmdet.")
        if name not in known or scope not in ("mmengine", "mmdet") or "constructor" in node:
            raise ValueError(
                f"{checkpoint.path} names a component that is not registered, such as {name!r}, "
                "and code is never imported for a checkpoint: pass its config as --config"
            )
    return Config({**settings, "job": job, "model": stored["model"]})


def with_config(checkpoint: Checkpoint, config: Config, state_dict: Any, **meta: Any) -> Checkpoint:
    """Return a checkpoint, in memory, of other weights under another config."""
    meta = {**checkpoint.meta, "cfg": config_text(config.to_dict()), **meta}
    return Checkpoint(checkpoint.path, {"meta": meta, "state_dict": state_dict})
