"""An embedding model as it is deployed: its weights, and a description to rebuild it from."""

import json
import shutil
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.deploy.export import read_description
from ensemble_plugins.app.engine.runner.networks import create_network, without_sources
from ensemble_plugins.app.jobs.retrieval.checkpoints import has_probed_layouts, load_model
from ensemble_plugins.app.jobs.retrieval.gem import GeM
from ensemble_plugins.app.stored.programs import Program
from ensemble_plugins.core.sizes import Size, height_and_width
from ensemble_plugins.io.atomic import to_json, write_json
from ensemble_plugins.io.formats import EMBEDDING
from ensemble_plugins.io.images import Levels
from ensemble_plugins.io.weights import read_weights
from ensemble_plugins.retrieval import BIEREmbedder, MultiDepthTrunk
from ensemble_plugins.retrieval.network import shorten

FORMAT_VERSION = 2
"""Version 2 adds ``gem`` to the structure. A network without it is written as version 1."""
DESCRIPTION, WEIGHTS = "network.json", "model.safetensors"
_PROGRAM, _TIMM_KEYWORDS = "model.pt2", "config.json"


class _Unit(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors)


def build_trunk(structure: dict[str, Any], image_size: Size) -> Any:
    """Return the timm network alone, or inside a ``MultiDepthTrunk`` if it has ``depths``."""
    kwargs = {"num_classes": 0, **without_sources(structure)["model_kwargs"]}
    backbone = create_network(structure["name"], False, image_size=image_size, **kwargs)
    shorten(backbone, structure["dropped_blocks"], image_size)
    if gem := structure.get("gem"):
        backbone.set_submodule(gem["layer"], GeM(gem["powers"]))
    if structure["depths"] is None:
        return backbone
    reading = {key: structure[key] for key in ("depths", "pooling", "probe_layouts")}
    return MultiDepthTrunk(backbone, image_size=image_size, **reading)


def _network(structure: dict[str, Any], image_size: Size) -> nn.Module:
    parts = OrderedDict(trunk=build_trunk(structure, image_size))
    if structure.get("bier"):
        parts["embedder"] = BIEREmbedder(**structure["bier"])
        return nn.Sequential(parts)
    if structure.get("linear"):
        parts["embedder"] = nn.Linear(**structure["linear"])
    return nn.Sequential(OrderedDict(parts, unit=_Unit()))


@dataclass
class Embedding:
    path: Path
    network: nn.Module
    """From normalised images to unit vectors."""
    structure: dict[str, Any] | None
    """What rebuilds the network. An export of 0.2 or before has only its ``model.pt2``."""
    resizing: dict[str, Any]
    normalisation: dict[str, Any]
    levels: Levels = None
    threshold: float | None = None
    """The cosine below which a query is probably not in the catalogue, if training fitted one."""

    @classmethod
    def read(cls, path: Path) -> "Embedding":
        """Open a checkpoint's file, or an export's folder."""
        if not path.is_dir():
            return cls.of(Checkpoint.read(path))
        if (job := read_description(path)["job"]) != "retrieval":
            raise ValueError(f"{path} is a {job} model: give one that was trained for retrieval")
        return cls.of(path)

    @classmethod
    def of(cls, source: Checkpoint | Path) -> "Embedding":
        """Open a checkpoint or a folder, and leave the caller's random numbers as they were."""
        with torch.random.fork_rng(devices=[]):
            if isinstance(source, Path):
                return cls._in_folder(source)
            if EMBEDDING in source.content:
                return cls._rebuilt(source, source.content[EMBEDDING])
            return cls._trained(source)

    @classmethod
    def _trained(cls, checkpoint: Checkpoint) -> "Embedding":
        model, settings = load_model(checkpoint), without_sources(checkpoint.config["model"])
        structure = {
            "name": settings["name"],
            "model_kwargs": settings["model_kwargs"],
            "dropped_blocks": settings.get("dropped_blocks", 0),
            "depths": model.trunk.layers,
            "pooling": model.trunk.pooling,
            "probe_layouts": has_probed_layouts(checkpoint),
            "bier": {"in_features": model.embedder.widths, "sizes": model.embedder.sizes},
        }
        network = nn.Sequential(OrderedDict(trunk=model.trunk, embedder=model.embedder)).eval()
        normalisation = {**model.preprocessing, **checkpoint.normalisation}
        threshold = checkpoint.meta.get("calibration", {}).get("threshold")
        images = checkpoint.resizing, normalisation, checkpoint.levels
        return cls(checkpoint.path, network, structure, *images, threshold)

    @classmethod
    def _rebuilt(cls, weights: Checkpoint, description: dict[str, Any]) -> "Embedding":
        network = _network(description["structure"], description["resizing"]["size"])
        weights.load_into(network)
        return cls(weights.path, network.eval(), **description)

    @classmethod
    def _in_folder(cls, folder: Path) -> "Embedding":
        path = folder / DESCRIPTION if (folder / DESCRIPTION).exists() else folder / _TIMM_KEYWORDS
        try:
            stored = json.loads(path.read_bytes())
            if path.name == _TIMM_KEYWORDS:
                return cls._from_program(folder, stored)
            if (version := stored.pop("format_version")) not in (1, FORMAT_VERSION):
                raise ValueError(f"{path} has format version {version!r}: upgrade ensemble-plugins")
            return cls._rebuilt(Checkpoint(folder, read_weights(folder / WEIGHTS)), stored)
        except (AttributeError, json.JSONDecodeError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged ({error}): export the model again") from error

    @classmethod
    def _from_program(cls, folder: Path, keywords: dict[str, Any]) -> "Embedding":
        if "mean" not in keywords:
            raise ValueError(f"{folder} holds no network that embeds images: export its trunk too")
        resizing = {
            "size": keywords["input_size"][-1],
            "crop_share": keywords["crop_pct"],
            "interpolation": keywords["interpolation"],
        }
        normalisation = {key: keywords[key] for key in ("mean", "std")}
        return cls(folder, Program(folder / _PROGRAM), None, resizing, normalisation)

    @property
    def timm_keywords(self) -> dict[str, Any]:
        """The preprocessing, as keywords of ``timm.data.create_transform``."""
        return {
            "input_size": [3, *height_and_width(self.resizing["size"])],
            **{key: self.normalisation[key] for key in ("mean", "std")},
            "interpolation": self.resizing["interpolation"],
            "crop_pct": self.resizing["crop_share"],
            "crop_mode": self.resizing.get("crop_mode", "center"),
        }

    def _description(self) -> dict[str, Any]:
        keys = "structure", "resizing", "normalisation", "levels"
        return {key: getattr(self, key) for key in keys}

    def gives_the_vectors_of(self, other: "Embedding") -> bool:
        """Whether both have the same network, weights and preprocessing, in whatever files."""
        ours, theirs = (json.loads(to_json(each._description())) for each in (self, other))
        weights = [each.network.state_dict().values() for each in (self, other)]
        pairs = zip(*weights, strict=False)
        return ours == theirs and all(a.cpu().equal(b.cpu()) for a, b in pairs)

    def write(self, folder: Path) -> None:
        """Write the files that ``of`` opens."""
        if self.structure is None:
            for name in (_PROGRAM, _TIMM_KEYWORDS):
                shutil.copyfile(self.path / name, folder / name)
            return
        weights = {
            key: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for key, value in self.network.state_dict().items()
        }
        # safetensors' own writer hides why a write failed.
        (folder / WEIGHTS).write_bytes(safetensors.torch.save(weights))
        version = FORMAT_VERSION if "gem" in self.structure else 1
        description = {"format_version": version, **self._description()}
        write_json(folder / DESCRIPTION, {**description, "threshold": self.threshold})
