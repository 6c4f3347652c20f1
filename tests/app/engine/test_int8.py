import json
from pathlib import Path

import pytest
import torch

import ensemble_plugins
from ensemble_plugins.app.engine.deploy import int8


@pytest.fixture
def export(cli, demo_run, small_demos, any_speed_up):
    def run(job="classification"):
        model = demo_run(job) / "final.pth"
        return ensemble_plugins.export(model, "out", int8=True, data=small_demos(job))

    return run


@pytest.mark.parametrize(("job", "key"), [("classification", "score"), ("retrieval", "vector")])
def test_load_runs_the_file_that_was_checked(export, demo_run, job, key):
    facts = export(job)["int8"]
    assert facts["metric"] in ("accuracy", "recall@1")
    assert facts["score"] >= facts["float32"]["score"] - 0.01 > 0.5
    photos = sorted(Path("demo_data").rglob("*.png"))[:8]
    small, exact = (
        torch.tensor([record[key] for record in ensemble_plugins.load(source).predict(photos)])
        for source in ("out", demo_run(job) / "final.pth")
    )
    assert 0 < (small - exact).abs().mean() < 0.05

    Path("out/model.onnx").write_bytes(b"another")
    with pytest.raises(ValueError, match="damaged or replaced"):
        ensemble_plugins.load("out", device="cpu")


@pytest.mark.parametrize(
    ("name", "value", "reason"), [("MOST_LOSS", -1, "scores"), ("_LEAST_SPEED_UP", 1e6, "takes")]
)
def test_a_model_that_does_not_hold_is_not_written(export, monkeypatch, name, value, reason):
    monkeypatch.setattr(int8, name, value)
    with pytest.raises(ValueError, match=f"dynamic {reason}.*Nothing was written"):
        export()
    assert not Path("out").exists()


def test_it_needs_enough_images(cli, demo_run, write_classes):
    command = "export", demo_run("classification") / "final.pth", "out", "--int8"
    assert "--data" in cli.error(*command)
    assert "needs 100 images" in cli.error(*command, "--data", write_classes(Path("few")))


def test_an_export_and_a_report_give_the_time_for_one_image(cli, demo_run):
    run = demo_run("classification")
    ensemble_plugins.export(run / "final.pth", "out")
    timed = json.loads(Path("out/export.json").read_text())["latency"]
    assert timed["milliseconds"] > 0
    assert f"ms ({timed['timed_as']})" in (run / "report.html").read_text("utf-8")
