"""The config key ``calibrate``: a temperature, fitted on validation and folded into the model."""

from ensemble_plugins.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.engine.run import Run
from ensemble_plugins.engine.scoring import validation_scorer


def calibrate(run: Run, trained: Checkpoint) -> Checkpoint:
    given = run.config.get("calibrate")
    if not given or (run.resume and "calibration" in trained.meta):
        return trained
    if given is not True:
        return run.job.calibrate(trained, float(given))
    scorer = validation_scorer(run)
    result = run.job.calibrate(trained, scorer.gather(scorer.predict(trained, "to calibrate")))
    result.meta["calibration"]["validation"] = scorer.score(scorer.predict(result, "calibrated"))
    return result
