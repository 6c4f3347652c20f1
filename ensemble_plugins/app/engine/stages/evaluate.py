"""Saving a finished model, and scoring it with the config's test loop."""

import warnings
from dataclasses import replace
from typing import Any

from mmengine.dist import broadcast_object_list, is_main_process

from ensemble_plugins.app.engine.checkpoints.checkpoint import FORMAT_VERSION, Checkpoint
from ensemble_plugins.app.engine.config.editing import overridden
from ensemble_plugins.app.engine.config.errors import config_errors
from ensemble_plugins.app.engine.config.stored import with_config
from ensemble_plugins.app.engine.data.checks import check_data
from ensemble_plugins.app.engine.data.leaks import unseen
from ensemble_plugins.app.engine.data.splits import Part, Splits
from ensemble_plugins.app.engine.data.trained_on import as_meta, trained_on
from ensemble_plugins.app.engine.job import Job
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.runner.building import build_runner
from ensemble_plugins.app.engine.workdir import files
from ensemble_plugins.core.measures import count_flops
from ensemble_plugins.io.atomic import write_json
from ensemble_plugins.io.progress import say

_AT_CHANCE = (
    "The score is no better than chance. The usual causes are labels that do not match the "
    "images, too few images or steps, images too small to show the difference, or a learning rate "
    "that was set too high: try optim_wrapper.optimizer.lr=auto with a pretrained model"
)


def save(run: Run, model: Checkpoint) -> Checkpoint:
    if run.plan and run.splits:  # its config is the run's, and not that of one stage
        classes = {k: v for k, v in model.config["model"].items() if k == "num_classes"}
        config = overridden(run.job.branches.without(run.config), {"model": classes})
        model = with_config(model, config, model.state_dict)
    if run.splits and run.splits.trained_on is not None:
        model = model.with_meta(**as_meta(run.splits.trained_on))
    return files.save(model.with_meta(format_version=FORMAT_VERSION), run.work_dir / files.FINAL)


def _costs(job: Job, trained: Checkpoint) -> dict[str, Any]:
    """Return the parameters and operations. A count that fails must not cost a run its scores."""
    costs: dict[str, Any] = dict.fromkeys(("parameters", "flops"))
    try:
        network, inputs = job.deployed(trained)
        costs["parameters"] = sum(parameter.numel() for parameter in network.parameters())
        costs["flops"] = count_flops(network, inputs[:1])
    except Exception as error:  # a host's model can raise anything on a bare tensor
        warnings.warn(f"The model's operations were not counted: {error!r}", stacklevel=1)
    return costs


def _costs_and_history(job: Job, trained: Checkpoint) -> dict[str, Any]:
    """Return what a model costs, and what its checkpoint says of how it was made."""
    facts = _costs(job, trained)
    if "train_seconds" in trained.meta:
        facts["train_seconds"] = round(trained.meta["train_seconds"], 2)
    return facts | {
        key: trained.meta[key]
        for key in ("calibration", "merge", "validation")
        if key in trained.meta
    }


def _test(run: Run, part: Part, trained: Checkpoint) -> dict[str, Any]:
    config = overridden(run.config, {"load_from": None, "only_tests": True})
    config.test_dataloader, config.test_evaluator = part
    with config_errors():
        run.job.configure(config, trained)
        runner = build_runner(config, run.work_dir, run.device, run.title)
        runner.test_loop  # noqa: B018
    trained.load_into(runner.plain_model)
    metrics, first = dict(runner.test()), runner.test_evaluator.metrics[0]
    if per_class := getattr(first, "per_class", None):
        metrics["per_class"] = per_class
    is_at_chance = [getattr(first, "is_at_chance", False)]
    broadcast_object_list(is_at_chance)  # only the first rank computes the metric
    if is_at_chance[0]:
        metrics["warning"] = _AT_CHANCE
        say(f"{run.title}: {_AT_CHANCE}")
    if is_main_process():
        write_json(run.work_dir / files.DETAILS, getattr(first, "details", None))
    return metrics


def evaluate(run: Run, trained: Checkpoint) -> Checkpoint:
    """Write ``metrics.json``, which marks the run as finished, and add it to the ``meta``."""
    metrics = _test(run, run.splits.test, trained) if run.splits and run.splits.test else {}
    metrics |= _costs_and_history(run.job, trained) | dict(run.notes)
    if before := sum(note["seconds"] for note in run.notes.values()):
        metrics["train_seconds"] = round(metrics["train_seconds"] + before, 2)
    if is_main_process():
        write_json(run.work_dir / files.METRICS, metrics)
    return trained.with_meta(metrics=metrics)


def evaluate_checkpoint(run: Run, trained: Checkpoint) -> dict[str, Any]:
    """Do what the ``test`` command does, which leaves the folder's other files alone."""
    if trained.job != run.config.job:
        raise ValueError(f"{trained.path} is a {trained.job} model: give a {trained.job} config")
    config = overridden(run.config, {})
    with files.locked(run.work_dir):
        written = files.METRICS, files.DETAILS, files.REPORT
        files.refuse_foreign(*(run.work_dir / name for name in written))
        if (run.work_dir / files.METRICS).exists() and not run.overwrite:
            files.refuse_results(run.work_dir)
        with config_errors():
            run.job.configure(config, trained)
            part = Part(config.test_dataloader, config.test_evaluator)
            part = unseen(config, part, trained_on(trained, config), str(trained.path))
            check_data(config, {"test": part.loader})
        splits = Splits({}, None, part)
        return evaluate(replace(run, splits=splits), trained).meta["metrics"]
