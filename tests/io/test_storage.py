import os

import pytest
import torch

from ensemble_plugins.io.atomic import staged
from ensemble_plugins.io.weights import read_weights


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
