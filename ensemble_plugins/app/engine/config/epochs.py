"""``train_cfg.max_epochs="auto"``: a schedule that suits the number of training images."""

from pathlib import Path

from mmengine import Config
from mmengine.dist import get_world_size
from mmengine.registry import DATASETS

from ensemble_plugins.app.engine.config.editing import DELETE, overridden, section, shortened
from ensemble_plugins.core.checks import check_count
from ensemble_plugins.io.images import expand_images

_DEFAULTS = {"passes": 24, "min_steps": 500, "max_steps": 50_000}
SHARE = "schedule_share"
"""The key under which ``--time`` leaves its fraction, until the number of epochs is known."""


def with_schedule(config: Config) -> Config:
    """Return the config with a number of epochs, cut to any fraction that ``--time`` left."""
    config = with_epochs(config)
    if SHARE not in config:
        return config
    return shortened(overridden(config, {SHARE: DELETE}), config[SHARE])


def with_epochs(config: Config) -> Config:
    if config.train_cfg.get("max_epochs") != "auto":
        return config
    return overridden(config, {"train_cfg": {"max_epochs": auto_epochs(config)}})


def _images(config: Config, unlabelled: int | None) -> tuple[int, int]:
    """Count the labelled training images, and all. By default every unlabelled file counts."""
    dataset = DATASETS.build(config.train_dataloader.dataset)
    if unlabelled is None and config.get("teachers") and hasattr(dataset, "unlabelled"):
        files = expand_images([Path(config.unlabelled)]) if config.get("unlabelled") else []
        unlabelled = len(dataset.unlabelled) + len(files)
    return len(dataset), len(dataset) + (unlabelled or 0)


def batch_size(config: Config) -> int:
    return config.train_dataloader.get("batch_size", 1) * get_world_size()


def epoch_steps(config: Config, unlabelled: int | None = None) -> int:
    drawn = (config.train_dataloader.get("sampler") or {}).get("images")
    return max(1, (drawn or _images(config, unlabelled)[1]) // batch_size(config))


def auto_epochs(config: Config, unlabelled: int | None = None) -> int:
    """Return enough epochs for ``passes`` over the images, within the limits on the steps."""
    settings = section(config, "auto_epochs", _DEFAULTS) or _DEFAULTS
    for key, value in settings.items():
        check_count(f"auto_epochs.{key}", value)
    labelled, images = _images(config, unlabelled)
    # Unlabelled images take up to half of a batch, and the labelled ones must not get less time.
    least = settings["min_steps"] * (2 if images > labelled else 1)
    steps = min(max(settings["passes"] * images / batch_size(config), least), settings["max_steps"])
    return max(1, round(steps / epoch_steps(config, unlabelled)))
