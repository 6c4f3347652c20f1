"""Training a config: every step of a run, in order."""

from typing import Any

from ensemble_plugins.app.engine.learning_rate import with_learning_rate
from ensemble_plugins.app.engine.pipeline import prepare, run_stages
from ensemble_plugins.app.engine.run import Run
from ensemble_plugins.app.engine.stages.average import average
from ensemble_plugins.app.engine.stages.calibrate import calibrate
from ensemble_plugins.app.engine.stages.choose import choose
from ensemble_plugins.app.engine.stages.distil import distil
from ensemble_plugins.app.engine.stages.evaluate import evaluate, save
from ensemble_plugins.app.engine.stages.fit import fit
from ensemble_plugins.app.engine.stages.fit_members import fit_members
from ensemble_plugins.app.engine.teaching.fitting import consult_teachers

SET_UP = (
    with_learning_rate,  # with lr="auto", a range test
    consult_teachers,  # with `teachers`, weighs them and notes what they say of each image
)
TRAINING = (
    fit,  # trains one model. With `merge`, the start that its members share
    fit_members,  # with `merge`, trains each member from that start
)
FINISHING = (
    average,  # with `merge`, averages the members' weights
    distil,  # with `merge.distil`, teaches that average what the members know
    calibrate,  # with `calibrate`, folds a temperature into the last layer
    save,  # writes final.pth
    evaluate,  # tests it, and writes metrics.json
)


def train(run: Run) -> dict[str, Any]:
    """Train and test a config whose data is attached, and return the metrics."""
    run = choose(run)  # with `choose`, short trials settle what the config leaves open
    run = prepare(run)  # decides which images train, validate and test
    return run_stages(run, TRAINING + FINISHING, set_up=SET_UP)
