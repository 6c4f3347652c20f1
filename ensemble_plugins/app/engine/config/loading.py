"""Loading a config, and the changes that the command line makes to it."""

import difflib
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine import Config, DictAction

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import data_roots
from ensemble_plugins.core.checks import check_choice
from ensemble_plugins.io.formats import JOBS
from ensemble_plugins.io.shipped import find_config
from ensemble_plugins.mmengine_patches.config_names import knowing_our_configs

# What the Runner or the engine reads even when a config does not mention it.
_OPTIONAL_KEYS = {
    *("amp", "auto_scale_lr", "baseline", "checkpoint_seconds", "compile", "custom_hooks"),
    *("custom_imports", "data_root", "find_unused_parameters", "load_from", "metric"),
    *("model_wrapper_cfg", "param_scheduler", "randomness", "rivals", "sync_bn", "tune"),
    *("all_data", "calibrate", "ceiling", "choose", "ema", "env_cfg", "merge", "validate"),
    *("teachers", "teaching", "unlabelled", "visualizer", "auto_epochs", "auto_lr", "linear_probe"),
    *("from_data", "max_seconds", "max_latency", "candidates", "tiles"),
}
# Dictionaries without a `type` that still go to a function which refuses unknown keywords.
_KEYWORD_DICTS = {
    "model_kwargs",
    "ensemble",
    "grid",
    "loss",
    "base_loss",
    "randomness",
    "optim_wrapper",
}
_KEYWORD_DICTS |= {"train_dataloader", "test_dataloader", "val_dataloader", "train_cfg"}
_KEYWORD_DICTS |= {"augment", "choose", "dist_cfg", "distil", "ema", "env_cfg", "merge", "validate"}
_KEYWORD_DICTS |= {"parts", "split_head", "teaching", "auto_epochs", "auto_lr", "from_data"}


def _read(path: Path) -> Config:
    if path.suffix.lower() in (".pth", ".pt"):  # the job reads the config inside, as data
        return Config({"job": Checkpoint.read(path).job, "load_from": str(path.resolve())})
    try:
        with knowing_our_configs():
            config = Config.fromfile(path)
    except Exception as error:  # a config is the user's Python, and can raise anything
        raise ValueError(f"cannot load the config {path}: {error}") from error
    if config.get("default_scope") == "mmdet":
        config.setdefault("job", "detection")
    check_choice(f"`job` in {path}:", config.get("job"), JOBS)
    return config


def load_config(
    name: str,
    options: Sequence[str] | Mapping[str, Any] = (),
    adapt: Callable[[Config, Collection[str]], Config] = lambda config, keys: config,
) -> Config:
    """Load a config's name or path, and apply ``KEY=VALUE`` options or a dictionary of them.

    ``adapt`` gets the config and the options' keys first, so the options win over its changes.
    """
    path = find_config(name)
    config = adapt(_read(path), [option.partition("=")[0] for option in options])
    if "model" not in config and "load_from" in config:
        raise ValueError(
            f"{path} can replace a config only if it is a detector and --data is given: "
            f"give a config, with --cfg-options load_from={path}"
        )
    changed = apply_options(config, options)
    # A config that inherits from one of mmdet's keeps its `data_root`, though no data set uses it.
    roots = data_roots(config)
    overruled = "data_root" in changed
    if roots and all(root and Path(root).exists() for root in roots) and not overruled:
        if len(roots) > 1:
            config.pop("data_root", None)
        elif config.get("data_root"):
            config.data_root = roots.pop()
    return config


def apply_options(config: Config, options: Sequence[str] | Mapping[str, Any]) -> list[str]:
    """Change the config as ``--cfg-options`` does, and return the keys that were given."""
    changes = list(options.items() if isinstance(options, Mapping) else map(_parse, options))
    for key, value in changes:
        _check_key(config, key)
        _open_sections(config, key)
        try:
            config.merge_from_dict({key: str(value) if isinstance(value, Path) else value})
        except (AssertionError, KeyError, TypeError) as error:
            raise ValueError(f"cannot apply the option {key}={value!r}: {error}") from error
    return [key for key, _ in changes]


def _parse(option: str) -> tuple[str, Any]:
    key, equals, value = option.partition("=")
    if not equals:
        raise ValueError(f"--cfg-options takes KEY=VALUE, got {option!r}")
    try:
        return key, DictAction._parse_iterable(value)
    except AssertionError as error:
        raise ValueError(f"cannot apply the option {option!r}: {error}") from error


def _open_sections(node: Any, key: str) -> None:
    """Let ``merge = None`` take ``merge.members=4``, and ``augment = "flip"`` a keyword."""
    for part in key.split(".")[:-1]:
        if part in _KEYWORD_DICTS and not isinstance(node.get(part, {}), dict | list):
            node.pop(part)
        if not isinstance(node := node.get(part), dict):
            return


def _check_key(config: Config, key: str) -> None:
    """Refuse a key that nothing would read."""
    parts = key.split(".")
    if parts[0] in ("baseline", "rivals", "tune"):  # whose keys are the config's own
        parts = parts[2 if parts[0] == "rivals" else 1 :]
    node: Any = config.to_dict()
    for depth, part in enumerate(parts):
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        known = list(node) if isinstance(node, dict) else []
        if part in known:
            node = node[part]
        elif (depth == 0 and part in _OPTIONAL_KEYS) or (
            depth
            and (
                (parts[depth - 1] in _KEYWORD_DICTS and parts[:depth] != ["model", "train_cfg"])
                or ("type" in known and (depth == len(parts) - 1 or part in _KEYWORD_DICTS))
            )
        ):
            return
        else:
            close = difflib.get_close_matches(part, known) or known
            raise ValueError(f"unknown option {key!r}: for {part!r}, try {', '.join(close)}")
