"""timm's own scripts, which are not in its wheel. TIMM_CHECKOUT names a folder that has them."""

import json
import os
from pathlib import Path

import pytest
import timm
import torch

CHECKOUT = Path(os.environ.get("TIMM_CHECKOUT", "")).resolve()
pytestmark = pytest.mark.skipif(
    not (CHECKOUT / "validate.py").exists(), reason="set TIMM_CHECKOUT to a checkout of timm"
)
DATA = "--data-dir data --num-classes 4 --img-size 32 --device cpu --workers 1"
SHORT = "--batch-size 8 --epochs 1 --warmup-epochs 0 --lr 0.05 --output out"


@pytest.fixture
def train(cli, python, tmp_path, write_classes):
    for path in sorted(write_classes(tmp_path / "all", images=12).rglob("*.png")):
        folder = Path("data", "train" if int(path.stem) < 6 else "validation", path.parent.name)
        folder.mkdir(parents=True, exist_ok=True)
        path.rename(folder / path.name)

    def run(name, flags):
        arguments = f"{DATA} {SHORT} --experiment {name} {flags}".split()
        done = python("-m", "ensemble_plugins", "run", CHECKOUT / "train.py", *arguments)
        assert "WITHOUT" not in done.stderr
        return torch.load(f"out/{name}/last.pth.tar", weights_only=False)

    return run


def test_our_terms_reach_the_weights_from_flags_and_from_yaml(train):
    Path("a.yaml").write_text("model: ensemble_test_resnet\nmodel_kwargs: {members: 3}\n")
    ensemble = "--model ensemble_test_resnet --model-kwargs members=3"
    runs = ["--config a.yaml", ensemble, f"{ensemble} diversity=none", "--model test_resnet"]
    yaml, flags, no_diversity, stock = (
        train(f"run{number}", run)["state_dict"]["fc.weight"] for number, run in enumerate(runs)
    )
    assert torch.equal(yaml, flags)
    assert not torch.allclose(flags, no_diversity)
    assert not torch.allclose(no_diversity, stock)


def test_the_stock_options_resume_validate_and_export(cli, python, train):
    flags = (
        "--model ensemble_test_resnet --model-kwargs diversity=adversarial --mixup 0.2 --cutmix 1 "
        "--smoothing 0.1 --bce-loss --model-ema --amp --amp-dtype bfloat16 --grad-accum-steps 2 "
        "--layer-decay 0.8 --opt adamw --grad-checkpointing"
    )
    first = train("first", flags)
    second = train("second", f"{flags} --epochs 2 --resume out/first/last.pth.tar")
    assert (first["epoch"], second["epoch"]) == (0, 1)
    before, after = (run["task_state"]["ensemble"] for run in (first, second))
    assert not any(torch.equal(before[name], after[name]) for name in before)

    last = "out/second/last.pth.tar"
    arguments = f"{DATA} --model test_resnet --checkpoint {last} --results-file a.json".split()
    python(CHECKOUT / "validate.py", *arguments, "--results-format", "json")
    assert json.loads(Path("a.json").read_text())["model"] == "test_resnet"
    merged = cli.json("merge", "out/first/last.pth.tar", last, "--data", "data", "--work-dir", "m")
    assert merged["merge"]["members"] == 2
    cli("export", last, "export")
    exported = timm.create_model("local-dir:export", pretrained=True)
    torch.testing.assert_close(exported.state_dict(), second["state_dict_ema"])


def test_a_teacher_reaches_the_weights_and_stays_out_of_the_checkpoint(python, train):
    alone = train("alone", "--model ensemble_test_resnet")
    teacher = "teachers=out/alone/last.pth.tar teacher_steps=3"
    taught = train("taught", f"--model ensemble_test_resnet --model-ema --model-kwargs {teacher}")
    assert taught["state_dict"].keys() == alone["state_dict"].keys()
    assert not torch.allclose(*(run["state_dict"]["conv1.0.weight"] for run in (alone, taught)))
    assert taught["task_state"]["steps"] == 3
    arguments = f"{DATA} --model test_resnet --checkpoint out/taught/last.pth.tar".split()
    assert '"top1"' in python(CHECKOUT / "validate.py", *arguments).stdout


def test_the_linear_probe_comes_from_the_model_kwargs(train):
    flags = "--model ensemble_test_resnet --lr 1e-12 --mixup 0.2 --model-ema"
    probed, plain = (
        train(f"run{on}", f"{flags} --model-kwargs linear_probe={on}") for on in (1, 0)
    )
    assert probed["metric"] > plain["metric"] + 30
    torch.testing.assert_close(*(probed[k]["fc.weight"] for k in ("state_dict", "state_dict_ema")))
