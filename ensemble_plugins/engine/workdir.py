"""A run's folder: what it holds, and when it may be written again."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from mmengine import Config

from ensemble_plugins.engine.runner import FINAL, LAST
from ensemble_plugins.io.images import list_images

METRICS, DETAILS, SETTINGS = "metrics.json", "details.json", "settings.json"
PICTURES = "pictures"
"""A folder of PNG files that a hook drew, which a comparison's report shows."""


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}): pass --overwrite") from None


def log_folders(work_dir: Path) -> list[Path]:
    """Return the Runner's folders, one for each start, oldest first."""
    return sorted(work_dir.glob("[0-9]" * 8 + "_" + "[0-9]" * 6))


def settings_of(config: Config) -> dict[str, Any]:
    """Return all that decides a run's result: its config, and a digest of its data's listing."""
    settings = config.to_dict()
    for key in ("baseline", "rivals", "tune", "work_dir", "checkpoint_seconds"):
        settings.pop(key, None)
    data = Path(config.get("data_root") or "")
    if config.get("data_root") and data.exists():
        files = [data] if data.is_file() else list_images(data)
        listing = repr([(str(path), path.stat().st_size) for path in files])
        settings["data_digest"] = hashlib.sha256(listing.encode()).hexdigest()
    return json.loads(json.dumps(settings, default=repr))


def has_results(work_dir: Path) -> bool:
    return any((work_dir / name).exists() for name in (LAST, FINAL, METRICS))


def changed_settings(work_dir: Path, settings: dict[str, Any]) -> list[str]:
    """Return the top-level keys in which the run in ``work_dir`` differs from ``settings``."""
    stored = read_json(work_dir / SETTINGS) if (work_dir / SETTINGS).exists() else {}
    return sorted(key for key in {*stored, *settings} if stored.get(key) != settings.get(key))


def clear(work_dir: Path, keep: Path) -> None:
    """Remove what earlier runs wrote, and nothing else. ``keep`` is the new run's log folder."""
    for name in (METRICS, DETAILS, FINAL, LAST):
        (work_dir / name).unlink(missing_ok=True)
    for folder in log_folders(work_dir):
        if folder.name != keep.name and (folder / f"{folder.name}.log").exists():
            shutil.rmtree(folder)
