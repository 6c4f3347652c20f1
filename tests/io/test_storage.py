import json
import os

import numpy as np
import pytest
import torch

from ensemble_plugins.io.atomic import staged, write_json
from ensemble_plugins.io.weights import read_weights, write_weights


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def write():
        with staged(tmp_path / "a") as scratch:
            scratch.write_text("half")
            raise KeyboardInterrupt

    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_opening_a_checkpoint_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": MakesFolder()}, tmp_path / "a.pth")
    with pytest.raises(ValueError, match="could run code"):
        read_weights(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_with_a_block_overwritten_is_refused(tmp_path):
    torch.save({"weight": torch.randn(10_000)}, tmp_path / "a.pth")
    with open(tmp_path / "a.pth", "r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))
    with pytest.raises(ValueError, match=r"a\.pth is damaged"):
        read_weights(tmp_path / "a.pth")


def test_a_checkpoint_that_was_saved_without_checksums_opens(tmp_path):
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        torch.save({"weight": torch.ones(3)}, tmp_path / "a.pth")
    assert read_weights(tmp_path / "a.pth")["weight"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(bytes(100_000)),
        lambda path: np.savez(path.open("wb"), np.zeros(100_000)),
        lambda path: write_weights(path, {"a": torch.zeros(100_000)}),
    ],
)
def test_a_full_disk_names_the_file_and_keeps_the_old_one(tmp_path, room_for, write):
    (path := tmp_path / "a.npy").write_text("old")
    named = pytest.raises(OSError, match=f"cannot write {path} ")
    with named, room_for(1000), staged(path) as scratch:
        write(scratch)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_json_is_strict(tmp_path):
    write_json(tmp_path / "a.json", {"a": [float("nan"), 1.5], "b": float("inf")})
    assert json.loads((tmp_path / "a.json").read_text()) == {"a": [None, 1.5], "b": None}


def test_arrays_of_numbers_come_back_and_arrays_of_objects_are_refused(tmp_path):
    torch.save({"a": np.arange(6.0).reshape(2, 3).T}, tmp_path / "a.pth")
    torch.save(read_weights(tmp_path / "a.pth"), tmp_path / "again.pth")
    assert read_weights(tmp_path / "again.pth")["a"].tolist() == [[0, 3], [1, 4], [2, 5]]
    torch.save({"a": np.array([{}])}, tmp_path / "a.pth")
    with pytest.raises(ValueError, match="could run code"):
        read_weights(tmp_path / "a.pth")
