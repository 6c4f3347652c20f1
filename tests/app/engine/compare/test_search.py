import json
import math
from pathlib import Path

import pytest
from mmengine import Config

from ensemble_plugins.app.engine.compare.arms import arms_of
from ensemble_plugins.app.engine.compare.search import search, search_ranges
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.engine.data.splits import refuse_to_choose_on_test
from ensemble_plugins.app.engine.runner.hooks.divergence import DivergedError
from ensemble_plugins.app.engine.trials import Trials
from ensemble_plugins.app.jobs.detection.fine_tuning import set_baseline
from ensemble_plugins.io.shipped import shipped_configs

LR, WEIGHT = "optim_wrapper.optimizer.lr", "model.ensemble.diversity_weight"


def search_by(ranges, count, score, metric="accuracy"):
    return search(ranges, count, Trials(metric, lambda *trial: {metric: score(*trial)}))


def test_a_cost_is_minimised():
    found = search_by({"x": (1, 100)}, 8, lambda _, given: given.get("x", 50), "nll")
    assert found["settings"]["x"] == min(trial["score"] for trial in found["trials"])


def ranges_of(name, *options):
    config = load_config(name, options)
    if config.job == "detection":
        set_baseline(config)
    return search_ranges(arms_of(config))


def read(path):
    return json.loads(Path(path).read_text())


def test_each_arm_searches_around_its_own_settings_and_only_those_it_has():
    ranges = ranges_of("classification/quick_cifar")
    assert ranges["baseline"][LR] == pytest.approx((0.005, 0.08))
    assert ranges["dropout"][LR] == pytest.approx((0.01, 0.16))
    assert [name for name in ranges if WEIGHT in ranges[name]] == ["ensemble"]
    assert (
        WEIGHT not in ranges_of("classification/split_head_demo", f"tune.{WEIGHT}=None")["ensemble"]
    )
    assert list(ranges_of("classification/split_head_demo", "tune=None")["ensemble"]) == [LR]
    assert "model.grid.weight" not in ranges_of("detection/acf_grid_fddb")["baseline"]


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_can_be_tuned(name):
    assert all(LR in ranges for ranges in ranges_of(name, f"{LR}=0.001").values())
    refuse_to_choose_on_test(load_config(name), name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ([f"tune.{LR}={bad}"], "needs a factor")
            for bad in ("1", "wide", "True", "[1]", "[0,1]", "[2,1]", "[1,2,3]")
        ),
        (["tune=3"], "needs a factor"),
        (["tune.model.label_smoothing=2"], "cannot tune model.label_smoothing"),
        ([f"tune.{LR}=None", "tune.optim_wrapper.optimizer.weight_decay=None"], "unfair"),
    ],
)
def test_a_bad_search_space_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ranges_of("classification/split_head_demo", *options)


def test_the_search_finds_a_peak_beside_settings_that_diverge():
    def score(number, settings):
        if (x := settings.get("x", 0.001)) > 10:
            raise DivergedError
        return -abs(math.log(x))

    found = search_by({"x": (0.001, 1000)}, 30, score)
    assert 0.5 < found["settings"]["x"] < 2
    assert None in [trial["score"] for trial in found["trials"]]
    assert search_by({"x": (0.001, 1000)}, 12, score)["trials"] == found["trials"][:12]


def test_a_tie_keeps_the_configs_own_settings():
    assert search_by({"x": (1, 2)}, 3, lambda *_: 0.5)["settings"] == {}


def test_tuning_reads_the_validation_split_and_its_choice_is_what_trains(cli, small_demos):
    options = "train_cfg.max_epochs=2", f"{LR}=1e-6", f"tune.{LR}=[0.05,0.1]"
    arguments = "compare", "classification/split_head_demo", "--seeds", 1, "--work-dir", "run"
    printed = cli(*arguments, "--tune", 2, "--cfg-options", *options)
    comparison = read("run/comparison.json")
    for name in ("ensemble", "baseline"):
        tuning = comparison["tuning"][name]
        assert len(tuning["trials"]) == 2
        trial, final = (read(f"run/{name}/{r}/settings.json") for r in ("trial1", "tuned2/seed0"))
        assert trial["train_dataloader"]["dataset"]["split"] == "train"
        assert trial["test_dataloader"]["dataset"]["split"] == "val"
        assert final["test_dataloader"]["dataset"]["split"] == "test"
        assert final["optim_wrapper"]["optimizer"]["lr"] == tuning["settings"][LR] >= 0.05
        assert f"{LR}={tuning['settings'][LR]}" in printed
        assert f"{LR}={tuning['settings'][LR]}" in Path("run/report.html").read_text()
    assert final["model"]["ensemble"] is None
    written = {path: path.stat().st_mtime_ns for path in Path("run").rglob("metrics.json")}
    assert cli(*arguments, "--tune", 2, "--cfg-options", *options) == printed
    assert {path: path.stat().st_mtime_ns for path in written} == written


@pytest.mark.parametrize("trials", [0, -1, 1001])
def test_the_number_of_trials_is_bounded(cli, trials):
    assert "from 1 to 1000" in cli.error(
        "compare", "classification/split_head_demo", "--tune", trials
    )


def test_tuning_on_the_test_set_is_refused(cli):
    base = "mmdet::retinanet/retinanet_r18_fpn_1x_coco.py"
    Path("mine.py").write_text(f"_base_ = {base!r}\nbaseline = dict(randomness=dict(seed=0))")
    Path("annotations").mkdir()
    for part in ("train", "val"):
        coco = {"categories": [{"id": number} for number in range(80)]}
        Path(f"annotations/instances_{part}2017.json").write_text(json.dumps(coco))
    assert "on the test set" in cli.error("compare", "mine.py", "--data", ".", "--tune", 2)
    config = Config.fromfile("mine.py")
    config.val_dataloader.batch_size = 5
    with pytest.raises(ValueError, match="on the test set"):
        refuse_to_choose_on_test(config, "it")
    config.val_dataloader.dataset.ann_file = "other.json"
    refuse_to_choose_on_test(config, "it")
