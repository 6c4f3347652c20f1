"""A healthy file is not called damaged when the memory runs out."""

import pytest
import torch
from PIL import Image

from ensemble_plugins.io.images import read_image
from ensemble_plugins.io.weights import read_weights


def test_a_checkpoint(tmp_path, monkeypatch):
    torch.save({}, tmp_path / "a.pth")
    monkeypatch.setattr(torch, "load", lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(OSError, match=r"not enough memory to open .*a\.pth"):
        read_weights(tmp_path / "a.pth")


def test_an_image(tmp_path, monkeypatch):
    Image.new("L", (8, 8)).save(tmp_path / "a.png")
    monkeypatch.setattr(Image.Image, "convert", lambda *_: bytearray(1 << 60))
    with pytest.raises(OSError, match=r"not enough memory to read .*a\.png"):
        read_image(tmp_path / "a.png")
