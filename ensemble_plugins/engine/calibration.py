"""The config key ``calibrate``: a temperature, fitted on validation and folded into the model."""

import math
from pathlib import Path

from mmengine import Config
from mmengine.registry import DATASETS

from ensemble_plugins.engine.checkpoint import Checkpoint
from ensemble_plugins.engine.evaluate import Bench
from ensemble_plugins.engine.merger import Merger


def check(config: Config, merger: Merger) -> None:
    given = config.get("calibrate")
    if given is None or given is False:
        return
    if merger.calibrate is None:
        raise ValueError(
            f"only a classifier can be calibrated: remove `calibrate` for {config.job}"
        )
    if not isinstance(given, int | float) or not 0 < given < math.inf:
        raise ValueError(f"calibrate must be True, False or a temperature above 0, got {given!r}")


def lacks_images(config: Config) -> str | None:
    """Say why no image is left to fit a temperature on, if that is so."""
    if config.get("all_data"):
        return "all the images train, and `calibrate` is not the temperature of an earlier run"
    settings = config.train_dataloader.dataset
    try:
        DATASETS.build({**settings, "split": "val"})
    except ValueError as error:
        if "too few images" not in str(error):
            raise
        return "there are too few images for a validation split"
    return None


def calibrated(
    merger: Merger, config: Config, trained: Checkpoint, work_dir: Path, device: str
) -> Checkpoint:
    """Return the checkpoint with a temperature folded in. ``config`` tests on validation."""
    assert merger.calibrate is not None
    if config.calibrate is not True:
        return merger.calibrate(trained, float(config.calibrate))
    bench = Bench(merger, config, work_dir, device)
    result = merger.calibrate(trained, bench.results(bench.answers(trained, "to calibrate")))
    result.meta["calibration"]["validation"] = bench.scores(bench.answers(result, "calibrated"))
    return result
