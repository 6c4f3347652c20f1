"""What the checkpoints of each trainer look like, so that one is known without its host."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

JOBS = ("classification", "retrieval", "detection")
EMBEDDING = "embedding_description"
"""The entry that says how to rebuild an embedding network which has no config."""
# Where trainers keep the weights, the preferred ones first.
_WEIGHTS_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")
# Parts of a user's module that serve its training alone.
_FOR_TRAINING = re.compile(r"(^|[._])(ensemble|criterion|loss|optim|teacher)")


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
    """Return the tensors of nested dictionaries, without the prefixes of torch.compile and DDP."""
    tensors = {}
    for key, value in content.items():
        if isinstance(key, str):
            name = prefix + re.sub(r"^(module\.)+", "", key.replace("_orig_mod.", ""))
            if isinstance(value, Tensor):
                tensors[name] = value
            elif isinstance(value, dict):
                tensors |= all_tensors(value, f"{name}.")
    return tensors


def weights_of(content: dict[str, Any]) -> dict[str, Tensor]:
    """Return the weights in any trainer's checkpoint, or the averaged ones where it has both."""
    stored = (content[key] for key in _WEIGHTS_KEYS if isinstance(content.get(key), dict))
    return all_tensors(next(stored, content))


def only_trains(name: str) -> bool:
    """Whether a weight's name puts it in an ensemble's head, a loss, an optimiser or a teacher."""
    return bool(_FOR_TRAINING.search(name))


def below(weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def network_prefix(weights: Mapping[str, Tensor], names: Collection[str]) -> str:
    """Return what precedes a network's ``names`` among the weights of a module that holds it.

    That is ``"model."`` in a typical LightningModule, and empty for the network's own state dict.
    Of several copies of the network, a moving average is preferred, and a teacher is passed over.
    """
    wanted = set(names)
    counts = Counter(
        key[:start]
        for key in weights
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[start:] in wanted
    )
    counts = Counter({p: n for p, n in counts.items() if not only_trains(p)}) or counts
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())] or [""]
    first, *others = [prefix for prefix in best if "ema" in re.split(r"[._]", prefix)] or best
    ours = below(weights, first)
    for other in others:
        theirs = below(weights, other)
        if not all(torch.equal(ours[k], theirs[k]) for k in wanted & ours.keys() & theirs.keys()):
            raise ValueError(
                f"the weights hold two such networks, under {first!r} and {other!r}: "
                "save the state dict of the one that you want"
            )
    return first
