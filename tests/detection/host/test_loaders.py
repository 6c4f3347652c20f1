"""Importing the plugin leaves a user's own loading as it was."""

import argparse

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner.checkpoint import CheckpointLoader, load_from_local

import ensemble_plugins.detection  # noqa: F401
from ensemble_plugins.mmengine_patches.mmengine_loader import opening_runner_checkpoints


def save_as_runner(path):
    hub = {"log_scalars": {"loss": HistoryBuffer([1.0], [1])}, "runtime_info": {"epoch": 1}}
    content = {"state_dict": {"w": torch.ones(2)}, "meta": {"palette": np.arange(3)}}
    torch.save({**content, "message_hub": hub}, path)
    return str(path)


def test_mmengines_loader_stays_in_place():
    assert CheckpointLoader._get_checkpoint_loader("weights.pth") is load_from_local
    for remote in ("https://example.invalid/epoch_1.pth", "s3://bucket/epoch_1.pth"):
        assert CheckpointLoader._get_checkpoint_loader(remote).__module__.startswith("mmengine")


@pytest.mark.parametrize("name", ["weights.pth", "epoch_1.pth"])
def test_a_users_own_loader_and_map_location_are_used(tmp_path, monkeypatch, name):
    torch.save({"w": torch.ones(2)}, tmp_path / name)
    assert CheckpointLoader.load_checkpoint(str(tmp_path / name), "meta")["w"].is_meta
    monkeypatch.setitem(CheckpointLoader._schemes, "", lambda *given: argparse.Namespace(of=given))
    assert CheckpointLoader.load_checkpoint(name, "cuda").of == (name, "cuda")


def test_a_runners_checkpoint_opens_with_its_arrays_where_it_was_asked_for(tmp_path):
    content = CheckpointLoader.load_checkpoint(save_as_runner(tmp_path / "epoch_1.pth"), "meta")
    assert content["state_dict"]["w"].is_meta
    assert content["meta"]["palette"].tolist() == [0, 1, 2]


def test_one_of_another_name_opens_within_the_block_alone(tmp_path):
    path = save_as_runner(tmp_path / "renamed.pth")
    with opening_runner_checkpoints():
        assert CheckpointLoader.load_checkpoint(path)["state_dict"]["w"].tolist() == [1, 1]
    assert CheckpointLoader._get_checkpoint_loader(path) is load_from_local
