"""What a user's machine may lack: a usable GPU, a network, memory, or an old Python's functions."""

import pkgutil
import warnings

import pytest
import timm
import torch

from ensemble_plugins.app.engine.runner import devices

TOO_OLD = "The NVIDIA driver on your system is too old (found version 11040)."


class ProxyError(Exception):
    """Like httpx's errors, this is neither an OSError nor a RuntimeError."""


def refuse(error):
    def call(*_, **__):
        raise error

    return call


def test_a_run_names_its_device_and_needs_no_find_loader(cli, tiny, capsys, monkeypatch):
    monkeypatch.delattr(pkgutil, "find_loader", raising=False)
    tiny()
    assert "device: cpu\n" in capsys.readouterr().err


@pytest.mark.parametrize("has_warned", [False, True])
def test_a_gpu_that_torch_cannot_use_is_explained(cli, capsys, monkeypatch, has_warned):
    def is_available():
        if not has_warned:
            warnings.warn(f"CUDA initialization: {TOO_OLD}", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "init", refuse(RuntimeError(TOO_OLD)))
    monkeypatch.setattr(devices.shutil, "which", lambda name: has_warned)
    with pytest.warns(UserWarning, match="GPU is not used.*driver on your system is too old"):
        cli.error("predict", "absent.pth", "a.jpg")


@pytest.mark.parametrize(
    "arguments",
    [
        "classification/split_head_demo --cfg-options model.pretrained=True",
        "classification/split_head_demo --teacher test_resnet",
        "detection/grid_demo --model test_resnet",
    ],
)
def test_a_failed_download_is_one_message(cli, small_demos, monkeypatch, arguments):
    monkeypatch.setattr("timm.models._hub.hf_hub_download", refuse(ProxyError("403 Forbidden")))
    assert "ProxyError: 403 Forbidden" in cli.error("train", *arguments.split())


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("img_size=22400", "from 1 to 4096"),
        ("img_size=0", "from 1 to 4096"),
        ("input_size=(3,64,22400)", "from 1 to 4096"),
        ("in_chans=0", "in_chans must be"),
        ("crop_pct=0.001", "crop_pct"),
    ],
)
def test_a_state_dicts_image_size_is_limited(cli, option, message):
    torch.save(timm.create_model("test_resnet").state_dict(), "own.pth")
    own = "--model", "test_resnet", "--model-kwargs", option
    assert message in cli.error("export", "own.pth", "export", *own)


def test_memory_that_runs_out_is_one_message(cli, monkeypatch):
    monkeypatch.setattr(
        "ensemble_plugins.app.api.models.export", lambda *_, **__: torch.empty(2**55)
    )
    assert "out of memory" in cli.error("export", "own.pth", "export")


def test_a_highest_rate_of_zero_is_refused(tiny):
    with pytest.raises(ValueError, match=r"auto_lr\.most"):
        tiny(options={"optim_wrapper.optimizer.lr": "auto", "auto_lr.most": 0})
