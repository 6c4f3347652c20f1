"""`run` on a script built from the parts of timm's ``train.py``. It needs no checkout of timm."""

import sys
from pathlib import Path

import pytest
import timm
import timm.task
import torch

SCRIPT = Path(__file__).with_name("small_train.py")
TREENET = "members=2 branch_after=layer2 objective=distillation diversity=adversarial"


@pytest.fixture
def train(cli, monkeypatch, tmp_path, write_classes, recwarn):
    for name in ("ClassificationTask", "MultiLabelClassificationTask"):
        monkeypatch.setattr(timm.task, name, getattr(timm.task, name))  # restored afterwards
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    write_classes(tmp_path / "data")

    def run(name, flags):
        Path(name).mkdir()
        common = f"--data-dir data --num-classes 4 --img-size 32 --epochs 1 --output {name}"
        cli("run", SCRIPT, *f"{common} {flags}".split())
        assert not any("WITHOUT" in str(warning.message) for warning in recwarn)
        return torch.load(f"{name}/last.pth.tar", weights_only=False)

    return run


def test_the_members_and_their_diversity_reach_the_weights(train):
    ensemble = "--model ensemble_test_resnet --model-kwargs"
    runs = [f"{ensemble} members=3", f"{ensemble} members=3 diversity=none"]
    runs += [f"{ensemble} members=1", "--model test_resnet"]
    diverse, split, single, stock = (
        train(f"run{number}", run)["state_dict"]["fc.weight"] for number, run in enumerate(runs)
    )
    assert not torch.allclose(diverse, split, atol=1e-6)
    assert not torch.allclose(split, stock, atol=1e-4)
    torch.testing.assert_close(single, stock)


def test_a_resumed_run_equals_a_whole_one_and_exports_its_average(cli, train):
    flags = f"--grad-checkpointing --model ensemble_test_resnet --model-kwargs {TREENET}"
    first, whole = train("first", flags), train("whole", f"{flags} --epochs 2")
    resumed = train("resumed", f"{flags} --epochs 2 --resume first/last.pth.tar")
    for key in ("state_dict", "task_state", "state_dict_ema", "task_state_ema"):
        torch.testing.assert_close(resumed[key], whole[key])
    gates = (run["task_state"]["ensemble"]["gate.weight"] for run in (first, resumed))
    assert not torch.equal(*gates)

    timm.create_model("test_resnet", num_classes=4).load_state_dict(resumed["state_dict"])
    cli("export", "resumed/last.pth.tar", "export")
    exported = timm.create_model("local-dir:export", pretrained=True)
    torch.testing.assert_close(exported.state_dict(), resumed["state_dict_ema"])
