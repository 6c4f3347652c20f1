import io
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

from ensemble_plugins.app.engine.deploy.export import write_program
from ensemble_plugins.app.stored.programs import Program


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.constant = nn.Linear(4, 12), torch.tensor([1.0, 2.0])

    def forward(self, x):
        q, k, v = self.layer(x).reshape(x.shape[0] * 2, 3, 1, 2).unbind(1)
        with torch.autocast("cpu", enabled=False):
            mixed = nn.functional.scaled_dot_product_attention(q, k, v) * self.constant
        best = mixed.masked_fill(mixed < -9, -torch.inf).max(1).values
        return best.reshape(x.shape[0], 4)[:, torch.arange(3, device=x.device)].double()


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("marker"),)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder, network = tmp_path_factory.mktemp("program"), Attention().eval()
    write_program(network, torch.randn(2, 4), folder)
    return network, folder / "model.pt2"


def edited(source, ending, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile("model.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(ending) else old.read(name))
    return Path("model.pt2")


def test_a_program_computes_what_its_network_does(written):
    network, path = written
    inputs = torch.randn(5, 4)
    torch.testing.assert_close(Program(path)(inputs), network(inputs))


def test_a_pickle_in_the_archive_is_never_opened(written, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(Payload(), buffer := io.BytesIO())
    path = edited(written[1], "sample_inputs/model.pt", lambda _: buffer.getvalue())
    assert Program(path)(torch.randn(1, 4)).shape == (1, 3)
    path = edited(written[1], "weights_config.json", lambda data: data.replace(b"false", b"true"))
    with pytest.raises(ValueError, match="pickled object"):
        Program(path)
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    "target", ["torch.load", "torch.ops.aten.from_file.default", "torch.ops.aten.linear.__class__"]
)
def test_only_operators_on_tensors_are_called(written, tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    names = b"torch.ops.aten.linear.default", target.encode()
    with pytest.raises(ValueError, match="never run"):
        Program(edited(written[1], "models/model.json", lambda data: data.replace(*names)))
