"""What decides a run's result, so that a run is reused only where it would come out the same."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.dist import get_world_size

from ensemble_plugins import __version__
from ensemble_plugins.app.engine.checkpoints.load_from import start_file
from ensemble_plugins.app.engine.config.editing import data_roots
from ensemble_plugins.app.engine.data.checks import Digests
from ensemble_plugins.app.engine.runner.precision import optim_wrapper_type
from ensemble_plugins.app.engine.workdir.files import SETTINGS
from ensemble_plugins.io.digests import file_digest
from ensemble_plugins.io.images import expand_images, is_hidden, list_images
from ensemble_plugins.io.inspection import inspect_images

FORMAT_VERSION = 2
_ENVIRONMENT = {"device", "precision", "ranks", "version"}
_ANNOTATION_SUFFIXES = {".csv", ".json", ".mat", ".sqlite", ".txt", ".xml"}
_ANNOTATION_SUFFIXES |= {".labels", ".names", ".yaml", ".yml"}
# These mark a run, a comparison, an export or an index that was put among the data.
_OUR_FOLDERS = {SETTINGS, "comparison.json", "export.json", "manifest.json"}


def _annotation_files(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    for parent, folders, files in os.walk(root, followlinks=True):
        if _OUR_FOLDERS.intersection(files):
            folders[:], files = [], []
        folders[:] = [name for name in folders if not is_hidden(name)]
        paths = (Path(parent, name) for name in files if not is_hidden(name))
        yield from (path for path in paths if path.suffix.lower() in _ANNOTATION_SUFFIXES)


def file_digests(config: Config) -> dict[str, str]:
    """Digest every file that might be read, for a data set that does not say what it reads."""
    digest = hashlib.sha256()
    roots = [Path(root) for root in data_roots(config) if root]
    for path in sorted(path for root in roots for path in _annotation_files(root)):
        digest.update(bytes.fromhex(file_digest(path)))
    digests, data = {"annotations_digest": digest.hexdigest()}, Path(config.get("data_root") or "")
    if config.get("data_root") and data.exists():
        files = [data] if data.is_file() else list_images(data)
        listing = repr([(str(path), path.stat().st_size) for path in files])
        digests["data_digest"] = hashlib.sha256(listing.encode()).hexdigest()
    return digests


def _teaching_files(config: Config) -> list[object]:
    """Return the digests of the teachers that are files, and of the unlabelled images."""
    teachers = [start_file(each) for each in config.get("teachers") or () if isinstance(each, str)]
    images = expand_images([Path(config.unlabelled)]) if config.get("unlabelled") else []
    digests: list[object] = [file_digest(path) for path in teachers if path.is_file()]
    return digests + [facts.digest for facts in inspect_images(images)]


def _environment(config: Config, device: str) -> dict[str, Any]:
    return {
        "device": torch.device(device).type,
        "ranks": get_world_size(),
        "precision": optim_wrapper_type(config, device),
        "version": __version__,
    }


def settings_of(config: Config, device: str, read: Digests) -> dict[str, Any]:
    """Return all that decides a run's result: its config, what it reads, and what it runs on."""
    settings = config.to_dict()
    for key in (
        "baseline",
        "rivals",
        "ceiling",
        "tune",
        "work_dir",
        "checkpoint_seconds",
        "max_seconds",
    ):
        settings.pop(key, None)
    settings["images_digest"] = read.images
    settings |= {"annotations_digest": read.records} if read.records else file_digests(config)
    if read_too := _teaching_files(config):
        settings["teaching_digest"] = hashlib.sha256(repr(read_too).encode()).hexdigest()
    start = start_file(config.load_from) if config.get("load_from") else Path()
    settings["load_from_digest"] = file_digest(start) if start.is_file() else None
    settings |= {"format_version": FORMAT_VERSION, **_environment(config, device)}
    return json.loads(json.dumps(settings, default=repr))


def differences(stored: dict[str, Any], settings: dict[str, Any], *, finished: bool) -> list[str]:
    """Return the top-level keys in which a stored run differs from ``settings``.

    A run that was stopped may go on elsewhere, as a requeued job does.
    """
    keys = {*stored, *settings} - (set() if finished else _ENVIRONMENT)
    return sorted(key for key in keys if stored.get(key) != settings.get(key))
