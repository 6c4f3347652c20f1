"""Merging checkpoints that a user already has."""

import copy
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import barrier, get_world_size, is_main_process
from mmengine.registry import DATASETS

from ensemble_plugins import __version__
from ensemble_plugins.core.averaging import check_classes
from ensemble_plugins.core.checks import MAX_MEMBERS, check_choice
from ensemble_plugins.engine import calibration, workdir
from ensemble_plugins.engine.checkpoint import FORMAT_VERSION, Checkpoint
from ensemble_plugins.engine.evaluate import Bench, facts_of
from ensemble_plugins.engine.fit import config_errors, save
from ensemble_plugins.engine.job import Job
from ensemble_plugins.engine.merge_plan import Plan
from ensemble_plugins.engine.merger import merger_of
from ensemble_plugins.engine.merging import Judge, Merging
from ensemble_plugins.engine.networks import without_sources
from ensemble_plugins.engine.run import on_validation
from ensemble_plugins.engine.runner import FINAL
from ensemble_plugins.engine.survey import survey
from ensemble_plugins.io.atomic import write_json
from ensemble_plugins.io.splits import read_parts

METHODS = ("auto", "average", "distil")
_IMAGE_KEYS = ("size", "crop_share", "interpolation")


def members_of(job: Job, checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Return the models in these checkpoints, if any method could merge them."""
    merger = merger_of(job)
    members = [branch for checkpoint in checkpoints for branch in merger.branches_of(checkpoint)]
    if not 2 <= len(members) <= MAX_MEMBERS:
        raise ValueError(f"give from 2 to {MAX_MEMBERS} checkpoints, or one of a TreeNet")
    check_classes([m.classes for m in members], [str(m.path) for m in members])
    for member in members:
        merger.model_of(member)  # refuses weights that are not what the file says they are
    return members


def _config_for(job: Job, member: Checkpoint, recipe: Config) -> Config:
    """Return the recipe with the member's model and images, tested on validation."""
    config, model = copy.deepcopy(recipe), member.config["model"]
    config.model, config.load_from = without_sources(model) if "name" in model else model, None
    config.calibrate = bool(config.get("calibrate"))  # a given temperature is already folded in
    config.validate = None
    tested = config.test_dataloader.dataset
    datasets = (tested, config.train_dataloader.dataset) if "size" in tested else ()
    for dataset in datasets:
        own = member.config["test_dataloader"]["dataset"]
        dataset.update({key: own[key] for key in _IMAGE_KEYS if key in own})
    with config_errors():
        job.configure(config, member)
    if datasets and "classes" in tested:  # a student must keep its teachers' order
        config.train_dataloader.dataset.classes = tested.classes
    if datasets and tested.get("layout", "folders") == "folders":
        parts = read_parts(Path(tested.data_root), tested.get("class_folders", "top"))
        if parts.keys() == {"train", "val"}:  # timm's layout, whose val a run would test on
            config.train_dataloader.dataset.split, tested.split = "trainval", "test"
            return config
    return on_validation(config)


def _warn_of_flattery(members: Sequence[Checkpoint], config: Config) -> None:
    settings = config.train_dataloader.dataset
    loaders = [member.config.get("train_dataloader", {}) for member in members]
    splits = {loader.get("dataset", {}).get("split") for loader in loaders} & {"trainval", "all"}
    if "size" in settings and splits:
        used, kept = (
            len(DATASETS.build({**settings, "split": s})) for s in (min(splits), settings.split)
        )
        if used > kept:
            warnings.warn(
                "these models may have trained on the validation images, which flatters their "
                "scores and blunts the choice between them: give data with a val split of its own",
                stacklevel=1,
            )


def _check_folder(work_dir: Path, members: Sequence[Checkpoint], *, overwrite: bool) -> None:
    workdir.refuse_foreign_files(work_dir)
    for member in members:
        workdir.refuse_to_lose(member.path, work_dir)
    if workdir.has_results(work_dir) and not overwrite:
        raise FileExistsError(
            f"{work_dir} already holds results: pass --overwrite, or another --work-dir"
        )


def _with_data(
    job: Job, members: list[Checkpoint], recipe: Config, work_dir: Path, method: str, device: str
) -> Checkpoint:
    merger, config = merger_of(job), _config_for(job, members[0], recipe)
    with config_errors():
        survey(config, {"train": config.train_dataloader, "validation": config.test_dataloader})
        _warn_of_flattery(members, config)
        if "size" in (loader := config.train_dataloader).dataset:  # or drop_last may drop all
            images = len(DATASETS.build(loader.dataset)) // get_world_size()
            loader.batch_size = max(1, min(loader.batch_size, images))
    judge = Judge(
        lambda model: Bench(merger, _config_for(job, model, recipe), work_dir, device),
        config.get("metric", job.METRIC),
    )
    merging = Merging(merger, config, work_dir, device, "")
    distil = method == "distil" or (method == "auto" and merging.why_no_mean(members) is not None)
    plan = Plan(distil=(Plan.of(config) or Plan()).distil)
    merged = merging.merge(members, plan, judge, distil=distil)
    if config.get("calibrate") and merger.calibrate:
        config = _config_for(job, merged, recipe)
        merged = calibration.calibrated(merger, config, merged, work_dir, device)
    return merged


def merge_files(
    job: Job,
    members: list[Checkpoint],
    recipe: Config | None,
    work_dir: Path,
    *,
    method: str,
    device: str,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write ``final.pth`` and ``metrics.json``. ``recipe`` is a config whose data is attached."""
    check_choice("method", method, METHODS)
    if recipe is None and method == "distil":
        raise ValueError("distillation needs images: pass --data DIR")
    with workdir.locked(work_dir):
        _check_folder(work_dir, members, overwrite=overwrite)
        barrier()
        if is_main_process():
            workdir.clear_stages(work_dir)
        barrier()
        if recipe is None:
            merging = Merging(merger_of(job), None, work_dir, device, "")
            merged = merging.merge(members, Plan(), None, distil=False)
        else:
            merged = _with_data(job, members, recipe, work_dir, method, device)
        record = merged.meta["merge"]
        record["checkpoints"] = [member.path.name for member in members]
        merged.meta.update(format_version=FORMAT_VERSION, ensemble_plugins_version=__version__)
        scores = record.get("validation", {}).get(record["result"], {})
        scores = merged.meta.get("calibration", {}).get("validation", scores)
        metrics = scores | facts_of(job, merged)
        if is_main_process():  # only now, so that a merge that fails costs no results
            for name in (workdir.METRICS, workdir.DETAILS, workdir.SETTINGS):
                (work_dir / name).unlink(missing_ok=True)
        save(merged, work_dir / FINAL)
        if is_main_process():
            write_json(work_dir / workdir.METRICS, metrics)
    return metrics
