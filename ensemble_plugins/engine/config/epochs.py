"""``train_cfg.max_epochs="auto"``: a schedule that suits the number of training images."""

from pathlib import Path

from mmengine import Config
from mmengine.dist import get_world_size
from mmengine.registry import DATASETS

from ensemble_plugins.core.checks import check_count
from ensemble_plugins.engine.config.editing import DELETE, overridden, section, shortened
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


def auto_epochs(config: Config, unlabelled: int | None = None) -> int:
    """Return enough epochs for ``passes`` over the images, within the limits on the steps."""
    settings = section(config, "auto_epochs", _DEFAULTS) or _DEFAULTS
    loader = config.train_dataloader
    for key, value in settings.items():
        check_count(f"auto_epochs.{key}", value)
    dataset = DATASETS.build(loader.dataset)
    images = len(dataset) + (unlabelled or 0)
    if unlabelled is None and config.get("teachers"):
        images += len(getattr(dataset, "unlabelled", ()))
        images += len(expand_images([Path(config.unlabelled)])) if config.get("unlabelled") else 0
    batch = loader.batch_size * get_world_size()
    # Unlabelled images take up to half of a batch, and the labelled ones must not get less time.
    least = settings["min_steps"] * (2 if images > len(dataset) else 1)
    steps = min(max(settings["passes"] * images / batch, least), settings["max_steps"])
    an_epoch = max(1, loader.sampler.get("images", images) // batch)
    return max(1, round(steps / an_epoch))
