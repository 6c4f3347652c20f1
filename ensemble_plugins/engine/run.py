"""Training and testing one config."""

import copy
import warnings
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import barrier, is_main_process

from ensemble_plugins.engine import calibration, choice, fingerprint, workdir
from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.config import (
    overridden,
    set_data_root,
    use_validation_split,
    validates_on_test_data,
)
from ensemble_plugins.engine.evaluate import Bench, evaluate, facts_of
from ensemble_plugins.engine.fit import config_errors, fit, runner_for, save, trainer_for
from ensemble_plugins.engine.job import Job
from ensemble_plugins.engine.machine import join_ranks
from ensemble_plugins.engine.merge_plan import Plan
from ensemble_plugins.engine.merger import described, merger_of
from ensemble_plugins.engine.merging import Judge, Merging
from ensemble_plugins.engine.runner import FINAL
from ensemble_plugins.engine.start import start_file
from ensemble_plugins.engine.survey import survey
from ensemble_plugins.io.atomic import staged, write_json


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


def on_validation(config: Config) -> Config:
    """Return a copy of the config that tests on its validation split."""
    config = copy.deepcopy(config)
    use_validation_split(config)
    return config


def _hold_out(config: Config, plan: Plan | None) -> bool:
    """Keep the validation images out of training if anything is fitted on them, and say if so."""
    chooses = plan is not None and plan.validates
    if chooses and (config.get("all_data") or validates_on_test_data(config)):
        raise ValueError(
            "a greedy merge needs validation images that neither train nor test: "
            "give it some, or set merge.method=average"
        )
    if chooses and config.get("test_dataloader") == on_validation(config).test_dataloader:
        warnings.warn(
            "the merge is chosen on the images that score it, which flatters it", stacklevel=1
        )
    if config.get("calibrate") is True and (lack := calibration.lacks_images(config)):
        warnings.warn(f"{lack}, so the confidences are not calibrated", stacklevel=1)
        config.calibrate = False
    if holds := chooses or config.get("calibrate") is True:
        config.train_dataloader = on_validation(config).train_dataloader
    return holds or bool(config.get("validate"))


def _prepared(job: Job, config: Config) -> tuple[Config, str]:
    """Return the config with all that follows from its data, and a digest of that data."""
    config, plan = copy.deepcopy(config), Plan.of(config)
    calibration.check(config, merger_of(job))
    with config_errors():
        job.configure(config, None)  # which may find that no image is left to test on
        whole, validates = copy.deepcopy(config.train_dataloader), _hold_out(config, plan)
        if config.train_dataloader != whole:
            job.configure(config, None)
        loaders = {"train": config.train_dataloader}
        if not config.get("all_data"):
            loaders |= {"validation": on_validation(config).test_dataloader} if validates else {}
            loaders["test"] = config.test_dataloader
        return config, survey(config, loaders)


def _check_resumable(work_dir: Path, settings: dict[str, Any], *, resume: bool) -> None:
    ways_out = "pass --overwrite, or another --work-dir"
    if not resume:
        raise FileExistsError(f"{work_dir} already holds a run: --resume it, or {ways_out}")
    path, finished = work_dir / workdir.SETTINGS, (work_dir / workdir.METRICS).exists()
    stored = workdir.read_json(path) if path.exists() else {}
    if changed := fingerprint.differences(stored, settings, finished=finished):
        raise FileExistsError(f"the run in {work_dir} differs in {', '.join(changed)}: {ways_out}")


def _merged(job: Job, config: Config, plan: Plan, work_dir: Path, device: str, title: str) -> None:
    merger, judge = merger_of(job), None
    single = merger.without_branches(config)
    if plan.validates:
        bench = Bench(merger, on_validation(single), work_dir, device)
        judge = Judge(lambda _: bench, config.get("metric", job.METRIC))
    merged = Merging(merger, single, work_dir, device, title).train(config, plan, judge)
    save(described(merged, single, merged.state_dict), work_dir / FINAL)


def _chosen(job: Job, config: Config, work_dir: Path, device: str, *, resume: bool) -> Config:
    """Return the config with what it leaves to ``choose`` settled."""

    def trial(name: str, config: Config) -> dict[str, Any]:
        folder, title = work_dir / choice.FOLDER / name, f"{choice.FOLDER}/{name}"
        metrics = train(
            job, config, folder, device=device, title=title, resume=resume, overwrite=not resume
        )
        workdir.drop_weights(folder)
        return metrics

    record = choice.choose(job, config, trial)
    if is_main_process():
        write_json(work_dir / choice.FOLDER / workdir.CHOICE, {"format_version": 1, **record})
    return choice.settled(config, record["settings"])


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
    join_ranks(device)
    config = overridden(config, {"amp": True} if amp else {})
    if choice.open_choices(config):
        _prepared(job, config)  # what would stop the run stops it before its trials
        with workdir.locked(work_dir):
            if workdir.has_results(work_dir) and not (resume or overwrite):
                _check_resumable(work_dir, {}, resume=False)
            config = _chosen(job, config, work_dir, device, resume=resume and not overwrite)
    config, digest = _prepared(job, choice.settled(config, {}))
    settings, plan = fingerprint.settings_of(config, device, digest), Plan.of(config)
    merger, title = merger_of(job), title or work_dir.name
    with workdir.locked(work_dir):
        workdir.refuse_foreign_files(work_dir)
        if overwrite and config.get("load_from"):
            workdir.refuse_to_lose(start_file(config.load_from), work_dir)
        if workdir.has_results(work_dir) and not overwrite:
            _check_resumable(work_dir, settings, resume=resume)
            if (work_dir / workdir.METRICS).exists():
                return workdir.read_json(work_dir / workdir.METRICS)

        single = merger.without_branches(config) if plan else config
        runner = trainer_for(single, work_dir, device, title, resume=not overwrite)
        with config_errors():
            if not config.get("all_data"):
                runner.test_loop  # noqa: B018 - built now, so that a bad metric fails early
            if plan:
                Merging(merger, single, work_dir, device, title).rehearse(config, plan, runner)
        barrier()
        if is_main_process():
            if overwrite:  # only now, so that a mistyped option costs no results
                workdir.clear(work_dir, keep=Path(runner.log_dir))
            write_json(work_dir / workdir.SETTINGS, settings)
        barrier()
        if plan and not (work_dir / FINAL).exists():
            _merged(job, config, plan, work_dir, device, title)
        trained = fit(runner)
        if config.get("calibrate") and "calibration" not in trained.meta:
            calibrated = calibration.calibrated(
                merger, on_validation(single), trained, work_dir, device
            )
            trained = save(calibrated, work_dir / FINAL)
        if not config.get("all_data"):
            return evaluate(job, runner, trained, work_dir)
        facts = facts_of(job, trained)
        if is_main_process():
            write_json(work_dir / workdir.METRICS, facts)
        return facts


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
    join_ranks(device)
    config = copy.deepcopy(config)
    with workdir.locked(work_dir):
        if (work_dir / workdir.METRICS).exists() and not overwrite:
            raise FileExistsError(
                f"{work_dir} already holds results: pass --overwrite, or another --work-dir"
            )
        workdir.refuse_foreign_files(work_dir)
        with config_errors():
            job.configure(config, trained)
            survey(config, {"test": config.test_dataloader})
            runner = runner_for(config, work_dir, device, trained.path.name)
            runner.test_loop  # noqa: B018
        return evaluate(job, runner, trained, work_dir)
