"""The accuracy suite, and the tables that it writes into the manual."""

import json
from itertools import product
from pathlib import Path

import pytest

from benchmarks.suite.manifest import Arm, Study, read_manifest
from benchmarks.suite.running import recipe_digest, run_study, study_config
from benchmarks.suite.tables import PAGES, measures, rates, scores, with_tables
from ensemble_plugins.app.engine.compare.arms import arms_of
from ensemble_plugins.app.engine.config.editing import data_roots, set_data_root
from ensemble_plugins.app.engine.config.loading import load_config


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_of_the_committed_scores(page):
    text = page.read_text("utf-8")
    assert "<!-- end -->" in text
    assert with_tables(text, read_manifest()) == text, "run: python -m benchmarks.suite tables"


@pytest.mark.parametrize(
    "study", [s for s in read_manifest().values() if not s.alone], ids=lambda study: study.name
)
def test_each_arm_is_the_config_that_it_names(study, request, monkeypatch):
    monkeypatch.chdir(request.config.rootpath)
    names = [name for name in study.arms if name not in ("ensemble", "baseline")]
    arms = arms_of(study_config(study, names))
    for name in (
        name for name in names if not (study.arms[name].rival or study.arms[name].changes)
    ):
        options = [*study.options, *study.arms[name].options]
        wanted = load_config(study.arms[name].config or study.config, options)
        if study.arms[name].stock:
            wanted = arms_of(wanted)["baseline"]
        assert recipe_digest(arms[name]) == recipe_digest(wanted)
    assert len({*map(recipe_digest, arms.values())}) == len(study.arms)


def test_an_arm_reads_the_studys_data(tmp_path):
    config = study_config(read_manifest()["classification"], ["split_head"])
    set_data_root(config, tmp_path)
    assert data_roots(arms_of(config)["split_head"]) == {str(tmp_path)}


def test_kept_scores_are_not_run_again_on_a_new_machine(cli, tmp_path, write_classes):
    data, options = write_classes(tmp_path / "data"), ["train_cfg.max_epochs=1"]
    arms = {"ensemble": Arm("ours"), "baseline": Arm("single")}
    config, results = "classification/split_head_demo", Path("results")
    study = Study("a", config, "accuracy", ["b"], arms, options, 1, ceiling=2, results=results)
    run_study(study, "b", data, Path("first"), "cpu")
    run_study(study, "b", data, Path("second"), "cpu")
    assert not Path("second").exists()
    accuracy = json.loads(Path("first/a/b/ensemble/seed0/metrics.json").read_text())["accuracy"]
    _, ours, _, ceiling = scores(study)
    assert ours[:3] == ["ours", "1", f"{100 * accuracy:.1f}"]
    assert ceiling[0] == "ceiling: 2 baselines together"


def test_several_measures_get_a_column_each_and_a_paired_lead(tmp_path):
    arms = {"ensemble": Arm("ours"), "baseline": Arm("stock")}
    columns = {"A": "accuracy", "B": "other"}
    study = Study("a", "", "accuracy", ["b"], arms, seeds=2, measures=columns, results=tmp_path)
    for arm, seed in product(arms, (0, 1)):
        score = 0.25 * (1 + seed + (arm == "ensemble"))
        run = {"accuracy": score, "other": 1 - score, "train_seconds": 2, "flops": 3}
        study.store("b", arm, f"seed{seed}", run)
    _, ours, stock, lead = (row[:4] for row in measures(study))
    assert [ours, stock] == [["ours", "2", "62.5", "37.5"], ["stock", "2", "37.5", "62.5"]]
    assert lead[2:] == ["+25.0 (+25.0 to +25.0)", "-25.0 (-25.0 to -25.0)"]


def test_the_range_test_stands_beside_the_best_and_the_worst_rate(tmp_path):
    accuracies = {"baseline": 0.9, "ensemble": 0.5, "1e-4": 0.4, "1e-3": 0.6, "1e-2": 0.1}
    arms = {a: Arm(a, against="ensemble" if a[0] == "1" else "baseline") for a in accuracies}
    study = Study("a", "", "accuracy", ["b"], arms, seeds=1, results=tmp_path)
    for arm, accuracy in accuracies.items():
        study.store("b", arm, "seed0", {"accuracy": accuracy, "train_seconds": 1})
    assert rates(study)[1:] == [["ensemble", "50.0", "60.0 at 1e-3", "10.0 at 1e-2"]]
