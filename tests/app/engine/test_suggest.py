import json
from pathlib import Path

import pytest
import torch

import ensemble_plugins
from ensemble_plugins.app.engine import backbones
from ensemble_plugins.app.engine.deploy.latency import parse_latency

CANDIDATES = ["test_resnet:32,48,64", "test_efficientnet:32"]
SHORT = {"model.pretrained": False, "train_cfg.max_epochs": 1, "train_dataloader.batch_size": 8}
SHORT |= {"amp": False, "optim_wrapper.optimizer.lr": 1e-3}


@pytest.fixture(autouse=True)
def data(cli, monkeypatch, untrained_candidates, write_classes):
    """A network takes a millisecond for each 16 pixels of its side, and half that in 8 bits."""

    def milliseconds(network, inputs, device, int8=None):
        return inputs.shape[-1] / (32 if int8 else 16)

    monkeypatch.setattr(backbones.latency, "milliseconds", milliseconds)
    monkeypatch.setattr("ensemble_plugins.app.engine.reports.run.latency_of", lambda *_: None)
    for part in ("train", "test"):
        write_classes(Path("data", part), classes=8, images=8 if part == "train" else 2)


@pytest.fixture
def larger_is_better(monkeypatch):
    real = backbones._Judge.score
    monkeypatch.setattr(
        backbones._Judge, "score", lambda self, row: real(self, row) | {"score": row["size"] / 100}
    )


def suggest(config="classification/auto", **flags):
    flags = {"candidates": CANDIDATES, "data": "data", "device": "cpu", **flags}
    return ensemble_plugins.suggest(config, **flags)


def train(config="classification/auto", options=SHORT, **flags):
    flags = {"candidates": CANDIDATES, "data": "data", "work_dir": "run", **flags}
    metrics = ensemble_plugins.train(config, cfg_options=options, device="cpu", **flags)
    return metrics, ensemble_plugins.export("run/final.pth", "out")


def chosen():
    choice = json.loads(Path("run/backbone.json").read_text())["choice"]
    return choice["name"], choice["size"]


@pytest.mark.parametrize(("given", "ms"), [("5ms", 5), (" 0.02 S", 20), (".5ms", 0.5), (3, 3)])
def test_a_latency_is_read_with_its_unit(given, ms):
    assert parse_latency(given) == ms


@pytest.mark.parametrize("given", ["5", "0ms", "-1ms", "5 minutes", True, float("nan")])
def test_any_other_latency_is_refused(given):
    with pytest.raises(ValueError, match="--latency"):
        parse_latency(given)


@pytest.mark.parametrize("job", ["classification", "retrieval"])
def test_the_best_score_within_the_budget_wins(job):
    found = suggest(f"{job}/auto", latency="3ms")
    scores = {(row["name"], row["size"]): row.get("score") for row in found["candidates"]}
    assert scores.pop(("test_resnet", 64)) is None
    assert len(scores) == 3
    assert found["choice"]["score"] == max(scores.values()) > 0.5
    assert (found.work_dir / "candidates.png").is_file()


def test_only_training_images_are_scored(monkeypatch, write_classes):
    seen, real = [], backbones.PlainImages
    monkeypatch.setattr(backbones, "PlainImages", lambda *a: seen.extend(a[2]) or real(*a))
    write_classes(Path("data/val"), classes=8, images=3)
    suggest(latency="2ms", cfg_options={"calibrate": False})
    assert {path.parts[-3] for path in seen} == {"train"}


def test_a_budget_that_nothing_meets_names_the_fastest(cli):
    flags = "--data", "data", "--latency", "1ms", "--candidate", "test_resnet:48,64"
    assert "test_resnet at 48 px, with 3 ms" in cli.error("suggest", *flags)


def test_a_candidate_that_does_not_download_is_passed_over(cli):
    flags = "--candidate", "test_convnext:32", "--candidate", "test_resnet:32"
    printed = cli("suggest", "--data", "data", *flags)
    assert "Passed over: test_convnext" in printed
    assert "Best within 14 ms: test_resnet at 32 px" in printed  # a ResNet-18 at 224 px
    assert "see why above" in cli.error("suggest", "--data", "data", *flags[:3], "test_resnet:256")


@pytest.mark.parametrize(("kept", "size"), [(0.64, 64), (0.6, 32)])
def test_eight_bits_count_only_where_the_score_holds(larger_is_better, monkeypatch, kept, size):
    monkeypatch.setattr(backbones._Judge, "score_in_int8", lambda *_: kept)
    listed = {"candidates": [{"name": "test_resnet", "sizes": [32, 64], "int8": "static"}]}
    assert suggest(latency=2, candidates=None, cfg_options=listed)["choice"]["size"] == size


def test_the_score_in_eight_bits_is_measured():
    listed = {"candidates": [{"name": "test_resnet", "sizes": [32], "int8": "dynamic"}]}
    choice = suggest(latency=1, candidates=None, cfg_options=listed)["choice"]
    assert choice["int8_score"] == pytest.approx(choice["score"], abs=0.05)


def test_a_run_trains_its_choice_and_keeps_it_on_another_machine(
    cli, larger_is_better, monkeypatch
):
    metrics, _ = train(latency="3ms")
    exported = json.loads(Path("out/config.json").read_text())
    assert (exported["architecture"], exported["pretrained_cfg"]["input_size"][1]) == chosen()
    assert chosen() == ("test_resnet", 48)
    tested = cli.json("test", "classification/auto", "run/final.pth", "--data", "data")
    assert tested["accuracy"] == metrics["accuracy"]

    monkeypatch.setattr(backbones, "rank_backbones", None)
    again = {"data": "data", "work_dir": "run", "candidates": CANDIDATES, "resume": True}
    resumed = ensemble_plugins.train(
        "classification/auto", cfg_options=SHORT, latency="3ms", **again
    )
    assert resumed["accuracy"] == metrics["accuracy"]
    with pytest.raises(FileExistsError, match="latency"):
        ensemble_plugins.train("classification/auto", cfg_options=SHORT, latency="2ms", **again)


def test_a_refused_overwrite_leaves_the_run_its_choice(larger_is_better, monkeypatch):
    flags = {"data": "data", "work_dir": "run", "candidates": CANDIDATES, "cfg_options": SHORT}
    metrics = ensemble_plugins.train("classification/auto", latency=3, **flags)
    with pytest.raises((ValueError, OSError), match="absent"):
        ensemble_plugins.train(
            "classification/auto", latency=2, overwrite=True, teachers=["absent.pth"], **flags
        )
    monkeypatch.setattr(backbones, "rank_backbones", None)
    assert ensemble_plugins.train("classification/auto", latency=3, resume=True, **flags) == metrics
    assert chosen() == ("test_resnet", 48)


def test_a_given_size_is_respected(larger_is_better):
    train(options=SHORT | {"test_dataloader.dataset.size": 40})
    assert chosen()[1] == 40


def test_an_embedding_trains_its_choice():
    options = {**SHORT, "choose": None, "train_dataloader.batch_size": 16}
    assert "recall@1" in train("retrieval/auto", options, candidates=["test_resnet:32"])[0]
    assert torch.load("run/final.pth", weights_only=True)["state_dict"]


def test_any_other_config_is_only_held_to_the_budget(tiny):
    with pytest.raises(ValueError, match=r"no model answers in 0\.1 ms"):
        tiny(latency="0.1ms")
    assert not Path("run/backbone.json").exists()
