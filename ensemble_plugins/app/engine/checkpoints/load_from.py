"""The config key ``load_from``: a user's own weights as the start of a training.

Weights of a timm network go in as timm loads pretrained ones, while the network is built. All
others are matched by name to the whole model, or to its backbone.
"""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from mmengine import Config
from mmengine.runner.checkpoint import CheckpointLoader
from torch import Tensor, nn

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.io.formats import local_path, weights_of
from ensemble_plugins.io.progress import say
from ensemble_plugins.io.weights import loading_no_code, non_finite, read_weights

KEYWORD = "start_from"
"""The keyword of ``create_network`` that ``load_from`` becomes."""
WEB = ("http://", "https://")
_EXPORTED = ("model.safetensors", "model.pth", "pytorch_model.bin")


def start_file(source: str) -> Path:
    """Return the file that ``load_from`` means, which for an export's folder is its weights."""
    path = local_path(source)
    return next((path / name for name in _EXPORTED if (path / name).exists()), path)


def _downloaded(address: str) -> Path:
    """Return the file in torch's cache. mmengine's own download would run code from it."""
    folder = hashlib.sha256(address.encode()).hexdigest()[:16]  # many are called final.pth
    name = Path(urlsplit(address).path).name or "weights"
    path = Path(torch.hub.get_dir(), "checkpoints", folder, name)
    if not path.exists():
        say(f"downloading {address}")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(address, str(path), progress=False)
        except OSError as error:
            raise ValueError(
                f"cannot download {address} ({error}): save it as {path}, or name a file of "
                "your own in its place"
            ) from error
    return path


@contextmanager
def downloading_by_address() -> Iterator[None]:
    """Have mmengine download as ``load_from`` does. Its own cache goes by a file's name alone."""

    def load(address: str, map_location: Any = None) -> dict[str, Any]:
        return read_weights(_downloaded(address), map_location or "cpu")

    schemes = CheckpointLoader._schemes
    before = {prefix: schemes[prefix] for prefix in WEB}
    schemes.update(dict.fromkeys(WEB, load))
    try:
        yield
    finally:
        schemes.update(before)


def open_source(source: str) -> Checkpoint:
    """Read a file, an export's weights or what an address holds."""
    if source.startswith(WEB):
        return Checkpoint.read(_downloaded(source))
    path = start_file(source)
    if "://" in source:
        with loading_no_code():
            return Checkpoint(path, CheckpointLoader.load_checkpoint(source, map_location="cpu"))
    return Checkpoint.read(path)


def read_start(source: str) -> dict[str, Tensor]:
    """Return the tensors in a checkpoint, a state dict, a safetensors file or an export."""
    weights = weights_of(open_source(source).content)
    if not weights:
        raise ValueError(f"{source} holds no weights: give a checkpoint or a state dict")
    if bad := non_finite(weights, allow_infinite=True):
        raise ValueError(f"{source} holds weights that are not numbers, in {min(bad)}: replace it")
    return weights


def stored_config(source: str) -> dict[str, Any]:
    """Return the config that ``source`` was trained with, which is empty for bare weights."""
    return open_source(source).config


def is_built_in(config: Config, source: str) -> bool:
    given = (config.model.get("model_kwargs") or {}).get(KEYWORD)
    return given == source and bool(config.model.get("pretrained"))


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _counted(names: Collection[str]) -> set[str]:
    return {name for name in names if not name.endswith("num_batches_tracked")}


def report_loaded(
    source: str,
    given: Collection[str],
    wanted: Collection[str],
    used: set[str],
    outside: Collection[str] = (),
) -> None:
    """Say what was loaded, or refuse a file of which most does not fit.

    ``outside`` names the file's tensors that are not in the network which was ``given``.
    """
    given, wanted, used = _counted(given), _counted(wanted), _counted(used)
    if not used or 2 * len(used) < min(len(given), len(wanted)):
        raise ValueError(
            f"{source} does not fit the model: {len(used)} of its {len(given)} tensors match by "
            f"name and shape. It has {_some(given - used)}, and the model {_some(wanted - used)}"
        )
    line = f"load_from {source}: {len(used)} of {len(wanted)} tensors"
    if new := wanted - used:
        line += f". New: {_some(new)}"
    if unused := (given - wanted) | _counted(outside):
        line += f". Unused: {_some(unused)}"
    say(line, once=True)


def matching(weights: Mapping[str, Tensor], target: Mapping[str, Any]) -> set[str]:
    """Return the names under which both have a tensor of one shape."""
    return {k for k, v in weights.items() if getattr(target.get(k), "shape", None) == v.shape}


def place_start(model: nn.Module, source: str) -> tuple[nn.Module, dict[str, Tensor]]:
    """Return the part of ``model`` that ``source`` fits best, and the weights to load into it."""
    weights = read_start(source)
    parts = [
        module
        for name, module in model.named_modules()
        if name in ("", "backbone") or "pretrained_cfg" in vars(module)
    ]
    part = max(parts, key=lambda module: len(matching(weights, module.state_dict())))
    wanted = part.state_dict()
    used = matching(weights, wanted)
    report_loaded(source, weights, wanted, used)
    # Unknown names stay, since some of mmdet's layers rename older ones as they load.
    return part, {k: v for k, v in weights.items() if k in used or k not in wanted}
