import argparse
import os
from pathlib import Path

import pytest
import timm
import torch
from mmengine import Config
from safetensors.torch import save_file

from ensemble_plugins.app.api.jobs import job_named
from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.checkpoints.load_from import read_start
from ensemble_plugins.app.engine.data.leaks import source_files
from ensemble_plugins.app.engine.runner.networks import create_network

STILL = {"optim_wrapper.optimizer.lr": 0.0}


@pytest.fixture
def weights():
    return timm.create_model("test_resnet").state_dict()


class Marker:
    def __init__(self, folder):
        self.path = str(folder / "marker")

    def __reduce__(self):
        return open, (self.path, "w")


def trained():
    return Checkpoint.read("run/final.pth").state_dict


@pytest.mark.parametrize("form", ["bare", "timm", "ddp", "inside", "ema", "safetensors"])
def test_own_weights_start_a_classifier(tiny, weights, capsys, form):
    zeros = {key: value * 0 for key, value in weights.items()}
    forms = {
        "bare": weights,
        "timm": {
            "arch": "test_resnet",
            "args": argparse.Namespace(),
            "state_dict": zeros,
            "state_dict_ema": weights,
        },
        "ema": {"teacher": zeros, "student": zeros, "ema_student": weights},
        "ddp": {"model": {f"module.{key}": value for key, value in weights.items()}},
        "inside": {"state_dict": {f"net.body.{key}": value for key, value in weights.items()}},
    }
    path = f"start.{form}"
    torch.save(forms[form], path) if form in forms else save_file(weights, path)
    tiny(options={**STILL, "load_from": path})
    for key in ("conv1.0.weight", "layer4.0.conv2.weight"):
        assert torch.equal(trained()[f"network.{key}"], weights[key])
    assert "New: fc.bias, fc.weight" in capsys.readouterr().err


def test_a_start_names_what_it_does_not_use(weights, tmp_path, capsys):
    inside = {f"body.{key}": value for key, value in weights.items()} | {"pool.p": torch.ones(1)}
    torch.save({"model": inside, "projection": {"weight": torch.ones(2, 96)}}, tmp_path / "a.pth")
    create_network("test_resnet", True, start_from=str(tmp_path / "a.pth"))
    assert "Unused: pool.p, projection.weight" in capsys.readouterr().err


def test_each_address_has_its_own_download(tmp_path, monkeypatch):
    names = "v1/final.pth", "v2/final.pth", "v2/final.pth?revision=3"
    waiting = {f"https://example.invalid/{name}": torch.rand(2) for name in names}
    served = dict(waiting)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(
        "torch.hub.download_url_to_file",
        lambda address, path, progress: torch.save({"weight": waiting.pop(address)}, path),
    )
    for address, weight in 2 * list(served.items()):
        assert read_start(address)["weight"].equal(weight)


def test_a_vit_takes_own_weights_from_another_size(tiny):
    vit = timm.create_model("test_vit", num_classes=4)
    torch.save(vit.state_dict(), "start.pth")
    tiny(options={**STILL, "load_from": "start.pth", "model.name": "test_vit"})
    resized = timm.layers.resample_abs_pos_embed(vit.pos_embed, [2, 2])
    torch.testing.assert_close(trained()["network.pos_embed"], resized)
    assert torch.equal(trained()["network.head.weight"], vit.head.weight)


def test_every_branch_of_a_treenet_starts_from_own_weights(tiny, weights):
    torch.save(weights, "start.pth")
    tiny(options={**STILL, "load_from": "start.pth", "model.ensemble.branch_after": "layer2"})
    copies = [value for key, value in trained().items() if key.endswith("layer4.0.conv2.weight")]
    assert len(copies) == 4
    for copy in copies:
        torch.testing.assert_close(copy, weights["layer4.0.conv2.weight"], rtol=0.15, atol=0)


def test_an_earlier_run_starts_a_run_with_other_classes_or_another_job(tiny, demo_run):
    earlier = demo_run("classification") / "final.pth"
    first = Checkpoint.read(earlier).state_dict["network.conv1.0.weight"]
    tiny(options={**STILL, "load_from": earlier})
    assert torch.equal(trained()["network.conv1.0.weight"], first)
    options = {**STILL, "load_from": earlier, "model.name": "test_resnet"}
    tiny(job="retrieval", options=options, overwrite=True)
    assert torch.equal(trained()["trunk.backbone.conv1.0.weight"], first)


def test_a_bare_backbone_starts_a_detector(tiny, demo_run):
    whole = Checkpoint.read(demo_run("detection") / "final.pth").state_dict
    torch.save({k[9:]: v for k, v in whole.items() if k.startswith("backbone.")}, "start.pth")
    options = {**STILL, "load_from": "start.pth", "train_cfg.max_epochs": 1}
    options |= {f"{part}_dataloader.dataset.indices": 16 for part in ("train", "test")}
    tiny(job="detection", data=demo_run("detection") / "data", options=options)
    assert torch.equal(trained()["backbone.conv1.weight"], whole["backbone.conv1.weight"])


@pytest.mark.parametrize("job", ["classification", "detection"])
def test_weights_that_do_not_fit_stop_the_run_before_it_replaces_anything(tiny, demo_run, job):
    torch.save(timm.create_model("test_vit").state_dict(), "start.pth")
    data = "data" if job == "classification" else demo_run(job) / "data"
    (earlier := Path("run/final.pth")).parent.mkdir()
    torch.save({"meta": {"ensemble_plugins_version": "0.1"}}, earlier)
    kept = earlier.read_bytes()
    with pytest.raises(ValueError, match=r"start\.pth does not fit"):
        tiny(job=job, data=data, options={"load_from": "start.pth"}, overwrite=True)
    assert earlier.read_bytes() == kept


def test_a_downloaded_start_runs_no_code(tmp_path, monkeypatch):
    served = {"good.pth": {"weight": torch.ones(1)}, "bad.pth": {"weight": Marker(tmp_path)}}
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(
        "torch.hub.download_url_to_file",
        lambda address, path, progress: torch.save(served[Path(address).name], path),
    )
    assert read_start("https://example.invalid/good.pth") == served["good.pth"]
    with pytest.raises(ValueError, match="could run code"):
        read_start("https://example.invalid/bad.pth")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("source", ["bad.pth", "https://example.invalid/bad.pth"])
def test_a_backbones_init_cfg_runs_no_code(tiny, demo_run, tmp_path, monkeypatch, source):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # as mmdet's users often have it
    torch.save(bad := {"weight": Marker(tmp_path)}, "bad.pth")
    monkeypatch.setattr(
        "torch.hub.download_url_to_file", lambda address, path, progress: torch.save(bad, path)
    )
    start = {"_delete_": True, "type": "Pretrained", "checkpoint": source}
    options = {"model.backbone.init_cfg": start}
    with pytest.raises(ValueError, match="could run code"):
        tiny(job="detection", data=demo_run("detection") / "data", options=options)
    assert not (tmp_path / "marker").exists()
    assert "TORCH_FORCE_WEIGHTS_ONLY_LOAD" not in os.environ
    assert os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] == "1"


def test_each_address_in_an_init_cfg_has_its_own_download(tiny, small_demos, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "torch")

    def download(address, path, *_, **__):
        torch.save({"bn1.bias": torch.full((8,), 2.0 if "v2" in address else 1.0)}, path)

    monkeypatch.setattr("torch.hub.download_url_to_file", download)
    for version in 1, 2:
        address = f"https://example.invalid/v{version}/a.pth"
        start = {"_delete_": True, "type": "Pretrained", "checkpoint": address}
        options = {**STILL, "model.backbone.init_cfg": start}
        tiny(job="detection", data=None, options=options, overwrite=True)
        assert trained()["backbone.bn1.bias"].tolist() == pytest.approx([version] * 8)
    member = Checkpoint.read("run/final.pth")
    assert not source_files(job_named("detection").student_config(Config(member.config), member))
