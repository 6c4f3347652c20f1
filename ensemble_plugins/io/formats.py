"""What the checkpoints of each trainer look like, so that one is known without its host."""

from typing import Any

from torch import Tensor

JOBS = ("classification", "retrieval", "detection")
# Where trainers keep the weights, the preferred ones first.
_WEIGHTS_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")
_WRAPPERS = ("_orig_mod.", "module.", "_orig_mod.")  # of torch.compile and DDP, in either order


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
    return "retrieval" if is_bare_embedder(content) else None


def weights_of(content: dict[str, Any]) -> dict[str, Tensor]:
    """Return the tensors of any trainer's checkpoint, under the names that a plain model uses."""
    stored = next((content[k] for k in _WEIGHTS_KEYS if isinstance(content.get(k), dict)), content)
    weights = {}
    for name, value in stored.items():
        if isinstance(name, str) and isinstance(value, Tensor):
            for wrapper in _WRAPPERS:
                name = name.removeprefix(wrapper)
            weights[name] = value
    return weights
