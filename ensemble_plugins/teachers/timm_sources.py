"""timm's own formats: ``hf-hub:`` and ``local-dir:`` names, and ``save_for_hf`` folders."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ensemble_plugins.io.formats import LOCAL_DIR, local_path

_HUB, _CONFIG = ("hf-hub:", "hf_hub:"), "config.json"


def timm_source(source: str | os.PathLike[str]) -> str | None:
    """Return the name by which timm opens ``source``, or None for a file or an export of ours."""
    if (name := Path(source).as_posix()).startswith(_HUB):
        return name
    folder = local_path(source)
    is_timms = name.startswith(LOCAL_DIR) or (folder / _CONFIG).is_file()
    return f"{LOCAL_DIR}{folder}" if is_timms and not (folder / "export.json").exists() else None


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Give one message for a download that fails, or a folder that timm cannot read."""
    try:
        yield
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # timm, the Hub, json, torch and safetensors each have their own
        reason = ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])[:300]
        advice = "give an export, or a folder that timm's save_for_hf wrote"
        if name.startswith(_HUB):
            advice = "check the network, and that the repository holds a timm model"
        raise ValueError(f"cannot open {name} ({reason}): {advice}") from error


def stored_config(name: str) -> dict[str, Any]:
    """Return the ``config.json`` of what ``timm_source`` named, in its present layout."""
    from timm.models._hub import download_from_hf

    with _explained(name):
        is_remote, place = name.startswith(_HUB), name.partition(":")[2]
        path = Path(download_from_hf(place, _CONFIG)) if is_remote else Path(place, _CONFIG)
        config = json.loads(path.read_bytes())
        return {"pretrained_cfg": config, **config, "architecture": config["architecture"]}


def open_network(name: str, **options: Any) -> Any:
    """Return the trained network. timm reads only tensors from a pickled file."""
    import timm

    with _explained(name):
        return timm.create_model(name, pretrained=True, **options)


def label_names(config: Mapping[str, Any]) -> list[str]:
    """Return a distinct name for each class, or none. timm also allows gaps and repeats."""
    names = config.get("label_names") or ()
    if isinstance(names, Mapping):
        numbered = {int(key): name for key, name in names.items()}
        names = [numbered.get(number, number) for number in range(config["num_classes"])]
    counts = Counter(names)
    return [f"{name} ({n})" if counts[name] > 1 else str(name) for n, name in enumerate(names)]
