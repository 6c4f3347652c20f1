"""The data sets' ``crop_mode`` and ``levels``, which the training images decide."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config
from mmengine.registry import DATASETS

from ensemble_plugins.core.sizes import Size, height_and_width
from ensemble_plugins.io.images import deep_values, image_size
from ensemble_plugins.io.parallel import in_threads
from ensemble_plugins.io.progress import say

FRAMING = ("crop_mode", "levels")
_SAMPLE = 1000
_LONG = 5 / 3 + 1e-9  # a centre crop loses over 40% of a picture this much longer than the input
_SHARE_OF_LONG = 0.1
_STRAY_PIXELS, _STRAY_IMAGES = 0.001, 0.01


@lru_cache(maxsize=4 * _SAMPLE)
def _measure(path: Path, *_stamps: int) -> tuple[float, tuple[float, ...] | None]:
    """Return an image's width over its height, and the range of any values of more than 8 bits."""
    (width, height), values = image_size(path), deep_values(path)
    if values is None:
        return width / height, None
    return width / height, tuple(np.quantile(values, [_STRAY_PIXELS, 1 - _STRAY_PIXELS]))


def _measure_file(path: Path) -> tuple[float, tuple[float, ...] | None]:
    status = path.stat()
    return _measure(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _suited_to(paths: Sequence[Path], size: Size) -> dict[str, Any]:
    """Return the settings that these images need, where the defaults would lose much of them."""
    sample = [path for path in paths[:: -(-len(paths) // _SAMPLE) or 1] if path.is_file()]
    measured = list(in_threads(_measure_file, sample))
    suited: dict[str, Any] = {}
    height, width = height_and_width(size)
    stretches = [aspect * height / width for aspect, _ in measured]
    if sum(not 1 / _LONG <= each <= _LONG for each in stretches) > _SHARE_OF_LONG * len(measured):
        suited["crop_mode"] = "squash"
    if ranges := [span for _, span in measured if span and np.isfinite(span).all()]:
        lows, highs = zip(*ranges, strict=True)
        low = float(np.quantile(lows, _STRAY_IMAGES, method="lower"))
        high = float(np.quantile(highs, 1 - _STRAY_IMAGES, method="higher"))
        if low < high:
            suited["levels"] = [low, high]
    return suited


def _datasets(config: Config) -> list[dict[str, Any]]:
    """Return the training data set's settings, and those of the others of its type."""
    loaders = [config.get(f"{part}_dataloader") for part in ("train", "val", "test")]
    datasets = [loader["dataset"] for loader in loaders if loader]
    return [dataset for dataset in datasets if dataset.get("type") == datasets[0].get("type")]


def frame(config: Config, stated: Config, earlier: Mapping[str, Any] | None = None) -> None:
    """Give all of a config's data sets one ``crop_mode`` and one pair of ``levels``.

    What one of them states holds for the others. The rest follows from the training images, or
    from the ``earlier`` settings of the same run. ``stated`` is the config as the user wrote it.
    """
    datasets = _datasets(config)
    settings = {key: each[key] for each in datasets for key in FRAMING if key in each}
    if earlier:
        suited = earlier.get("train_dataloader", {}).get("dataset", {})
    else:
        with DATASETS.switch_scope_and_registry(config.get("default_scope")) as registry:
            kind = registry.get(str(datasets[0].get("type")))
            known = [key for key in FRAMING if hasattr(kind, key) and key not in settings]
            paths = registry.build(datasets[0]).image_paths() if known else []
            suited = _suited_to(paths, datasets[0].get("size") or 1)
        suited = {key: suited[key] for key in known if key in suited}
        if "crop_mode" in suited:
            say("framing: many of the images are long, so all are squashed whole, not cropped")
        if "levels" in suited:
            say("framing: {:g} is black and {:g} is white in deep images".format(*suited["levels"]))
    settings = {key: suited[key] for key in FRAMING if key in suited} | settings
    for dataset, written in zip(datasets, _datasets(stated), strict=False):
        dataset.update({key: dataset.get(key, value) for key, value in settings.items()})
        if dataset.get("crop_mode") == "squash" and written.get("crop_share") == "pretrained":
            dataset["crop_share"] = 1.0  # or the ends would be cut off after all
