"""A run's folder: what it holds, and when it may be written again."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mmengine import Config

from ensemble_plugins.engine.config import data_roots
from ensemble_plugins.engine.runner import FINAL, LAST
from ensemble_plugins.io.images import is_hidden, list_images

METRICS, DETAILS, SETTINGS = "metrics.json", "details.json", "settings.json"
PICTURES = "pictures"
"""A folder of PNG files that a hook drew, which a comparison's report shows."""
_ANNOTATIONS = "annotations_digest"
_ANNOTATION_SUFFIXES = {".csv", ".json", ".mat", ".sqlite", ".txt", ".xml"}
# These mark a run, a comparison, an export or an index that was put among the data.
_OUR_FOLDERS = {SETTINGS, "comparison.json", "export.json", "manifest.json"}


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}): pass --overwrite") from None


def log_folders(work_dir: Path) -> list[Path]:
    """Return the Runner's folders, one for each start, oldest first."""
    return sorted(work_dir.glob("[0-9]" * 8 + "_" + "[0-9]" * 6))


def _annotation_files(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    for parent, folders, files in os.walk(root, followlinks=True):
        if _OUR_FOLDERS.intersection(files):
            folders[:], files = [], []
        folders[:] = [name for name in folders if not is_hidden(name)]
        paths = (Path(parent, name) for name in files if not is_hidden(name))
        yield from (path for path in paths if path.suffix.lower() in _ANNOTATION_SUFFIXES)


def _annotations_digest(config: Config) -> str:
    digest = hashlib.sha256()
    roots = [Path(root) for root in data_roots(config) if root]
    for path in sorted(path for root in roots for path in _annotation_files(root)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def settings_of(config: Config) -> dict[str, Any]:
    """Return all that decides a run's result: its config, and digests of its data."""
    settings = config.to_dict()
    for key in ("baseline", "rivals", "tune", "work_dir", "checkpoint_seconds"):
        settings.pop(key, None)
    data = Path(config.get("data_root") or "")
    if config.get("data_root") and data.exists():
        files = [data] if data.is_file() else list_images(data)
        listing = repr([(str(path), path.stat().st_size) for path in files])
        settings["data_digest"] = hashlib.sha256(listing.encode()).hexdigest()
    settings[_ANNOTATIONS] = _annotations_digest(config)
    return json.loads(json.dumps(settings, default=repr))


def has_results(work_dir: Path) -> bool:
    return any((work_dir / name).exists() for name in (LAST, FINAL, METRICS))


def changed_settings(work_dir: Path, settings: dict[str, Any]) -> list[str]:
    """Return the top-level keys in which the run in ``work_dir`` differs from ``settings``."""
    stored = read_json(work_dir / SETTINGS) if (work_dir / SETTINGS).exists() else {}
    stored.setdefault(_ANNOTATIONS, settings[_ANNOTATIONS])  # a run that recorded none
    return sorted(key for key in {*stored, *settings} if stored.get(key) != settings.get(key))


def clear(work_dir: Path, keep: Path) -> None:
    """Remove what earlier runs wrote, and nothing else. ``keep`` is the new run's log folder."""
    for name in (METRICS, DETAILS, FINAL, LAST):
        (work_dir / name).unlink(missing_ok=True)
    for folder in log_folders(work_dir):
        if folder.name != keep.name and (folder / f"{folder.name}.log").exists():
            shutil.rmtree(folder)
