"""Training and testing one config."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import barrier, is_main_process
from mmengine.runner import Runner
from torch.utils.flop_counter import FlopCounterMode

from ensemble_plugins.engine import workdir
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.config import set_data_root
from ensemble_plugins.engine.job import Job
from ensemble_plugins.engine.machine import place_runner, set_precision
from ensemble_plugins.engine.runner import FINAL, LAST, build_runner
from ensemble_plugins.io.atomic import staged, write_json
from ensemble_plugins.io.images import check_image
from ensemble_plugins.io.progress import track


def attach_data(job: Job, config: Config, data: Path | None, work_dir: Path) -> None:
    """Point the config at ``data``, or at demo data written into ``work_dir``."""
    if data is None and config.get("demo_data"):
        data = work_dir / "data"
        barrier()
        if is_main_process() and not data.exists():
            with staged(data) as scratch:
                job.write_demo_data(scratch)
        barrier()
    elif data is None and config.get("data_root"):
        data = Path(config.data_root)
    if data is not None:
        set_data_root(config, data)
    elif "data_root" in config:
        raise ValueError("this config needs your images: pass --data DIR")


@contextmanager
def _config_errors() -> Iterator[None]:
    """Report a component that refuses its settings as a fault of the config."""
    try:
        yield
    except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError) as error:
        reason = str(error).strip("'\"").partition(". Please check")[0]
        raise ValueError(
            f"cannot build the config: {reason}. Check it and --cfg-options"
        ) from error


def _check_test_images(dataset: Any) -> None:
    """Find a damaged test image before the training that it would waste. Our data sets alone."""
    paths = dataset.image_paths() if hasattr(dataset, "image_paths") else []
    for path in track(paths, "check test images", len(paths)) if is_main_process() else paths:
        check_image(path)


def _test(job: Job, runner: Runner, trained: Checkpoint, work_dir: Path) -> dict[str, Any]:
    trained.load_into(runner.model.module if runner.distributed else runner.model)
    runner._has_loaded = True
    metrics = runner.test()
    network, inputs = job.deployed(trained)
    with FlopCounterMode(display=False) as counter:
        network(inputs[:1])
    metrics["parameters"] = sum(parameter.numel() for parameter in network.parameters())
    metrics["flops"] = counter.get_total_flops()
    if "train_seconds" in trained.meta:
        metrics["train_seconds"] = round(trained.meta["train_seconds"], 2)
    if is_main_process():
        details = getattr(runner.test_evaluator.metrics[0], "details", None)
        write_json(work_dir / workdir.DETAILS, details)
        write_json(work_dir / workdir.METRICS, metrics)  # last: it marks the run as finished
    return metrics


def train(
    job: Job,
    config: Config,
    work_dir: Path,
    *,
    device: str,
    title: str = "",
    resume: bool = False,
    overwrite: bool = False,
    amp: bool = False,
) -> dict[str, Any]:
    """Train and test a config whose data is attached, and return the metrics.

    With ``resume``, whatever the run in ``work_dir`` already did is not done again.
    """
    config = copy.deepcopy(config)
    if amp:
        config.amp = True
    with _config_errors():
        job.configure(config, None)
    settings = workdir.settings_of(config)
    if workdir.has_results(work_dir) and not overwrite:
        ways_out = "pass --overwrite, or another --work-dir"
        if not resume:
            raise FileExistsError(f"{work_dir} already holds a run: --resume it, or {ways_out}")
        if changed := workdir.changed_settings(work_dir, settings):
            raise FileExistsError(
                f"the run in {work_dir} differs in {', '.join(changed)}: {ways_out}"
            )
        if (work_dir / workdir.METRICS).exists():
            return workdir.read_json(work_dir / workdir.METRICS)

    config.work_dir = str(work_dir)
    config.resume = not overwrite and (work_dir / LAST).exists()
    if config.resume:
        config.load_from = str(work_dir / LAST)
    set_precision(config, device)
    place_runner(config, device)
    with _config_errors():
        runner = build_runner(config, title or work_dir.name)
        runner.train_loop, runner.test_loop  # noqa: B018 - built now, so bad data fails early
        runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    _check_test_images(runner.test_dataloader.dataset)
    if is_main_process():
        if overwrite:  # only now, so that a mistyped option costs no results
            workdir.clear(work_dir, keep=Path(runner.log_dir))
        write_json(work_dir / workdir.SETTINGS, settings)
    barrier()
    if not (work_dir / FINAL).exists():
        runner.train()
    barrier()
    if is_main_process():
        (work_dir / LAST).unlink(missing_ok=True)
    return _test(job, runner, Checkpoint.read(work_dir / FINAL), work_dir)


def run_test(
    job: Job,
    config: Config,
    trained: Checkpoint,
    work_dir: Path,
    *,
    device: str,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Test a checkpoint under a config whose data is attached, and return the metrics."""
    if trained.job != config.job:
        raise ValueError(f"{trained.path} is a {trained.job} model: give a {trained.job} config")
    if (work_dir / workdir.METRICS).exists() and not overwrite:
        raise FileExistsError(
            f"{work_dir} already holds results: pass --overwrite, or another --work-dir"
        )
    config = copy.deepcopy(config)
    config.work_dir = str(work_dir)
    place_runner(config, device)
    with _config_errors():
        job.configure(config, trained)
        runner = build_runner(config, trained.path.name)
        runner.test_loop  # noqa: B018
    return _test(job, runner, trained, work_dir)
