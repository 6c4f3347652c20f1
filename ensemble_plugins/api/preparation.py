"""From a function's arguments to the job, config, folder and device that the engine takes."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from mmengine import Config

from ensemble_plugins.api.jobs import job_named
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.choice import settled
from ensemble_plugins.engine.config import load_config, set_class_folders
from ensemble_plugins.engine.job import Job
from ensemble_plugins.engine.machine import choose_device, join_ranks
from ensemble_plugins.engine.process import left_as_it_was
from ensemble_plugins.engine.run import attach_data
from ensemble_plugins.engine.start import plan_start, stored_config
from ensemble_plugins.engine.validation import plan_validation
from ensemble_plugins.io.atomic import naming_full_disk
from ensemble_plugins.io.shipped import find_config


class Prepared(NamedTuple):
    job: Job
    config: Config
    work_dir: Path
    device: str


@contextmanager
def prepared(
    source: str | Path,
    suffix: str,
    data: str | Path | None,
    work_dir: str | Path | None,
    cfg_options: Sequence[str] | Mapping[str, Any],
    classes: str | None,
    device: str | None,
) -> Iterator[Prepared]:
    """Yield a config with its data attached, and afterwards put the process back as it was."""
    device = choose_device(device)
    with left_as_it_was():
        config = load_config(str(source), cfg_options)
        job = job_named(config.job)
        join_ranks(device, (config.get("env_cfg") or {}).get("dist_cfg"))
        name = find_config(str(source)).stem + suffix
        folder = Path(work_dir or Path("work_dirs", config.job, name))
        if classes is not None:
            set_class_folders(config, classes)
        with naming_full_disk(folder):
            attach_data(job, config, None if data is None else Path(data), folder)
            yield Prepared(job, config, folder, device)


def plan_training(job: Job, config: Config) -> None:
    """Apply the keys ``validate`` and ``load_from``."""
    plan_validation(config, job.METRIC)
    plan_start(config)
    source = config.get("choose") and config.get("load_from")
    if source and (stored := stored_config(source)).get("job") == config.job:
        _follow_choice(config, stored)


def _follow_choice(config: Config, stored: Mapping[str, Any]) -> None:
    """Take what is left to ``choose`` from a trained model, whose weights depend on it."""
    config.model = settled(config, stored.get("model") or {}).model
    config.pop("choose", None)


def follow_training(config: Config, trained: Checkpoint) -> None:
    """Read the data as the training did, unless the config says otherwise."""
    _follow_choice(config, trained.config)
    stored = (trained.config.get("train_dataloader") or {}).get("dataset", {})
    tested = config.test_dataloader.dataset
    for key in ("class_folders", "test_share"):
        if stored.get(key) and stored.get("type") == tested.get("type"):
            tested.setdefault(key, stored[key])
    if trained.config.get("all_data") and trained.config.get("data_root") == config.get(
        "data_root"
    ):
        warnings.warn(
            f"{trained.path} trained on all of this data, so its scores say nothing of new images",
            stacklevel=1,
        )
