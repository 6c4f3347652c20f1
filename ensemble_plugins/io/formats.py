"""What the checkpoints of each trainer look like, so that one is known without its host."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ensemble_plugins.io.averages import counterparts, with_averages
from ensemble_plugins.io.weight_names import (
    below,
    has_word,
    is_averaged,
    is_gem_power,
    only_trains,
    splittings,
)

JOBS = ("classification", "retrieval", "detection")
EMBEDDING = "embedding_description"
"""The entry that says how to rebuild an embedding network which has no config."""
LOCAL_DIR = "local-dir:"
# Where trainers keep the weights, the preferred ones first.
_WEIGHTS_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")
# What trainers save beside the weights, about the training itself.
_RECORDS = (
    "meta|message hub|task state|callbacks|loops|hyper ?parameters|hparams|args|cfg|config"
    "|optim(i[sz]ers?)?|loss(es)?"
)
_SCORES = "history|metrics|acc(s|uracy|uracies)?|scores|confusion|preds|predictions|targets|labels"
# A single number that is part of the model.
_SCALARS = "temp(erature)?|logit scale|calibrat[a-z]+|gem|pool(ing)?|power|weight|bias"
# A second copy of the weights that is known not to be the one to use.
_SPARE = "best|last|prev(ious)?|init(ial)?|current|online|raw|live|backup|target|momentum"


def local_path(source: str | os.PathLike[str]) -> Path:
    """Return the path of a model, which may be written as timm's ``local-dir:FOLDER``."""
    return Path(os.fspath(source).removeprefix(LOCAL_DIR)).expanduser()


def is_bare_embedder(content: dict[str, Any]) -> bool:
    """Whether this is a ``BIEREmbedder``'s state dict, as PML's trainers save it."""
    return "member_sizes" in content


def job_of(content: dict[str, Any], config: dict[str, Any]) -> str | None:
    """Return the job that a checkpoint is for. ``config`` is the one that mmengine stored in it."""
    if config.get("job") in JOBS:
        return config["job"]
    if config.get("default_scope") == "mmdet":
        return "detection"
    if "arch" in content:  # from timm's train.py
        return "classification"
    return "retrieval" if is_bare_embedder(content) or EMBEDDING in content else None


def all_tensors(content: Mapping[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    """Return all tensors and arrays, however nested, but for an optimiser's.

    The prefixes of torch.compile and DDP are removed.
    """
    tensors = {}
    for key, value in content.items():
        name = prefix + re.sub(r"^(module\.)+", "", str(key).replace("_orig_mod.", ""))
        if isinstance(value, Tensor):
            tensors[name] = value
        elif isinstance(value, np.ndarray):
            kind = float if value.dtype.kind == "f" else int
            tensors[name] = torch.from_numpy(np.array(value, kind))
        elif isinstance(value, list | tuple):
            tensors |= all_tensors(dict(enumerate(value)), f"{name}.")
        elif isinstance(value, dict) and "param_groups" not in value:
            tensors |= all_tensors(value, f"{name}.")
    return tensors


def _is_record(key: str, entry: Mapping[str, Tensor]) -> bool:
    """Whether an entry of a checkpoint only tells of the training: a score, a count or a seed."""
    if any(is_averaged(name) and not only_trains(name) for name in entry):
        return False
    is_layer = any(name.endswith(".weight") for name in entry)  # a head may be called `scores`
    if has_word(key, _RECORDS) and not (is_layer and has_word(key, "head")):
        return True
    if has_word(key, _SCORES) and not is_layer:
        return True
    return not any(
        is_gem_power(name)
        or has_word(name, _SCALARS)
        or (value.is_floating_point() and value.numel() > 1)
        for name, value in entry.items()
    )


def _averaged_tensors(content: dict[str, Any]) -> dict[str, Tensor]:
    tensors = all_tensors(content)
    if "meta" in content and "ema_state_dict.steps" in tensors:
        # mmengine swaps the two as it saves, so that entry holds the live weights.
        return {k: v for k, v in tensors.items() if not k.startswith("ema_state_dict.")}
    live = (f"{k}." for k in _WEIGHTS_KEYS if k in content and not is_averaged(k))
    return with_averages(tensors, next(live, ""))


def weights_of(content: dict[str, Any]) -> dict[str, Tensor]:
    """Return every tensor in any trainer's checkpoint that may bear on the model's output.

    The model's weights have their own names, and their averaged values if the file has those.
    What was saved beside them, such as a projection, is named after its entry.
    """
    tensors, entries = _averaged_tensors(content), defaultdict[str, dict[str, Tensor]](dict)
    for name, value in tensors.items():
        entries[name.partition(".")[0]][name] = value
    nested = [key for key in entries if isinstance(content.get(key), dict)]
    if (main := next((key for key in _WEIGHTS_KEYS if key in nested), None)) is None:
        if not nested or any("." in key for key in content.keys() & tensors.keys()):
            return tensors  # a bare state dict
        largest = max(nested, key=lambda key: len(entries[key]))
        kept = (e for key, e in entries.items() if key == largest or not _is_record(key, e))
        return {name: value for entry in kept for name, value in entry.items()}
    weights, beside = below(entries.pop(main), f"{main}."), dict[str, Tensor]()
    for key, entry in entries.items():
        if only_trains(key) or _is_record(key, entry):
            continue
        copied = counterparts({k: v for k, v in entry.items() if not is_averaged(k)}, weights)
        is_copy = 2 * len(copied) > max(len(weights), len(entry)) and (
            has_word(key, _SPARE) or all(entry[k].equal(weights[own]) for k, own in copied.items())
        )
        beside |= {k: v for k, v in entry.items() if not (is_copy and k in copied)}
    return weights | {f"beside.{k}" if k in weights else k: v for k, v in beside.items()}


def network_prefix(weights: Mapping[str, Tensor], names: Collection[str]) -> str:
    """Return what precedes a network's ``names`` among the weights of a module that holds it.

    That is ``"model."`` in a typical LightningModule, and empty for the network's own state dict.
    Of several copies of the network, a moving average is preferred, and a teacher is passed over.
    """
    wanted = set(names)
    counts = Counter(
        prefix for key in weights for prefix, rest in splittings(key) if rest in wanted
    )
    counts = Counter({p: n for p, n in counts.items() if not only_trains(p)}) or counts
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())] or [""]
    first, *others = [prefix for prefix in best if is_averaged(prefix)] or best
    ours = below(weights, first)
    for other in others:
        theirs = below(weights, other)
        if not all(torch.equal(ours[k], theirs[k]) for k in wanted & ours.keys() & theirs.keys()):
            raise ValueError(
                f"the weights hold two such networks, under {first!r} and {other!r}: "
                "save the state dict of the one that you want"
            )
    return first
