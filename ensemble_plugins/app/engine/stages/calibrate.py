"""The config key ``calibrate``: a classifier's temperature, or an embedder's threshold."""

from dataclasses import replace

from mmengine import Config

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.editing import overridden, shortened
from ensemble_plugins.app.engine.config.stored import with_config
from ensemble_plugins.app.engine.data.splits import ALL_BUT_VAL
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.scoring import validation_scorer
from ensemble_plugins.app.engine.stages.fit import train_model

_LAST_LENGTH, _LAST_RATE = 0.1, 0.1


def _finished_on_all_data(run: Run, trained: Checkpoint) -> Checkpoint:
    """Add a few epochs with the validation images too. A low rate keeps the temperature true."""
    config = run.job.branches.without(run.config) if run.plan else run.config
    config = overridden(config, {"train_dataloader": {"dataset": {"split": "all"}}})
    config = overridden(config, {"teaching": {"fade": 0}})
    config.optim_wrapper.optimizer.lr = _LAST_RATE * config.optim_wrapper.optimizer.lr
    run.job.configure(config, None)  # there may be more classes now
    last = train_model(run, "all_data", shortened(config, _LAST_LENGTH), trained)
    seconds = trained.meta["train_seconds"] + last.meta["train_seconds"]
    stored = Config({**trained.config, "model": last.config["model"]})
    finished = with_config(trained, stored, last.state_dict, train_seconds=seconds)
    return replace(finished, members=trained.members)


def calibrate(run: Run, trained: Checkpoint) -> Checkpoint:
    given = run.config.get("calibrate")
    if not given or (run.resume and "calibration" in trained.meta):
        return trained
    if given is not True:
        return run.job.calibrate(trained, float(given))
    scorer = validation_scorer(run)
    outputs = scorer.gather(scorer.predict(trained, "to calibrate"))
    if run.config.get("all_data") and run.config.train_dataloader.dataset.split == ALL_BUT_VAL:
        return run.job.calibrate(_finished_on_all_data(run, trained), outputs)
    result = run.job.calibrate(trained, outputs)
    result.meta["calibration"]["validation"] = scorer.score(scorer.predict(result, "calibrated"))
    return result
