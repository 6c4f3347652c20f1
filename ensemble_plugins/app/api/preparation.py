"""From a function's arguments to the run that the engine takes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import barrier, is_main_process

from ensemble_plugins.app.api.jobs import job_named
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import set_data_root
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.engine.data.framing import FRAMING
from ensemble_plugins.app.engine.data.selection import set_default, set_reading
from ensemble_plugins.app.engine.data.trained_on import read_as_trained
from ensemble_plugins.app.engine.job import Job
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.runner.devices import announce_device, choose_device, join_ranks
from ensemble_plugins.app.engine.runner.process import restoring_process_state
from ensemble_plugins.app.engine.stages.choose import with_choices
from ensemble_plugins.app.stored.earlier_runs import follow_earlier_runs
from ensemble_plugins.io.atomic import naming_full_disk, staged
from ensemble_plugins.io.once import reading_once
from ensemble_plugins.io.progress import whole_command
from ensemble_plugins.io.resized import keeping_copies
from ensemble_plugins.io.shipped import find_config


def attach_data(job: Job, config: Config, data: Path | None, work_dir: Path) -> None:
    """Point the config at ``data``, or at demo data written into ``work_dir``."""
    if data is None and config.get("demo_data"):
        data = work_dir / "data"
        barrier()
        if is_main_process() and not data.exists():
            with staged(data) as scratch:
                job.write_demo_data(scratch)
        barrier()
        set_default(config, stable_splits=False)  # it never grows, and its scores are published
    elif data is None and config.get("data_root"):
        data = Path(config.data_root)
    if data is not None:
        set_data_root(config, data)
    elif "data_root" in config:
        raise ValueError("this config needs your images: pass --data DIR")


@contextmanager
def new_run(
    source: str | Path,
    suffix: str,
    data: str | Path | None,
    work_dir: str | Path | None,
    cfg_options: Sequence[str] | Mapping[str, Any],
    reading: tuple[Any, ...],
    device: str | None,
    overwrite: bool,
) -> Iterator[Run]:
    """Yield a run with its data attached, and afterwards put the process back as it was.

    ``reading`` holds ``classes``, ``columns``, ``images`` and ``multi_label``.
    """
    device = choose_device(device)
    root = None if data is None else Path(data)
    with whole_command(), reading_once(), restoring_process_state():
        config = load_config(
            str(source), cfg_options, lambda own, keys: job_named(own.job).adapt(own, root, keys)
        )
        job = job_named(config.job)
        device = join_ranks(device, (config.get("env_cfg") or {}).get("dist_cfg"))
        name = find_config(str(source)).stem + suffix
        folder = Path(work_dir or Path("work_dirs", config.job, name))
        set_reading(config, *reading)
        if not overwrite:
            follow_earlier_runs(config, folder)
        with naming_full_disk(folder), keeping_copies(folder):
            attach_data(job, config, root, folder)
            announce_device(device)
            yield Run(job, config, folder, device, folder.name, overwrite=overwrite)


def following_training(config: Config, trained: Checkpoint) -> Config:
    """Return a config that reads the data as the training did, unless it says otherwise."""
    config = with_choices(config, trained.config.get("model") or {})
    if "name" in config.model and "name" in trained.config.get("model", {}):  # as --model set it
        config.model.name = trained.config["model"]["name"]
    for loader in (config.train_dataloader, config.test_dataloader):
        if loader.dataset.get("size") == "auto" and trained.config:
            loader.dataset.size = trained.resizing["size"]
    if trained.multi_label:
        config.metric = config.get("metric") or "map"
    read_as_trained(config, trained)
    tested = config.test_dataloader.dataset
    seen = (trained.config.get("test_dataloader") or {}).get("dataset", {})
    for key in seen.keys() & FRAMING:
        tested.setdefault(key, seen[key])
    return config
