import hashlib
import json
import zipfile
from pathlib import Path

import pytest
from torch.optim import LBFGS
from torch.optim.optimizer import register_optimizer_step_post_hook


def _data_digest(folder, seen_as):
    """The release's digest of the images in ``folder``, had that been at ``seen_as``."""
    images = sorted(path for path in folder.rglob("*") if path.suffix in (".png", ".jpg"))
    listing = [(str(seen_as / path.relative_to(folder)), path.stat().st_size) for path in images]
    return hashlib.sha256(repr(listing).encode()).hexdigest()


def _unpack(name, folder):
    """Unpack a release's files, and make their JSON name this folder as if written here."""
    with zipfile.ZipFile(Path(__file__).with_name(name)) as archive:
        archive.extractall(folder)
    old = json.loads((folder / "expected.json").read_text())["folder"]
    changes = {old: str(folder)}
    for data in filter(Path.exists, (folder / n for n in ("photos", "faces", "coco", "voc"))):
        changes[_data_digest(data, Path(old, data.name))] = _data_digest(data, data)
    for path in folder.rglob("*.json"):
        text = path.read_text("utf-8")
        for before, after in changes.items():
            text = text.replace(before, after)
        path.write_text(text, "utf-8")
    return folder


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    return _unpack("files.zip", tmp_path_factory.mktemp("released").resolve())


@pytest.fixture(scope="session")
def unpacked_0_2(tmp_path_factory):
    return _unpack("files_0_2.zip", tmp_path_factory.mktemp("released").resolve())


@pytest.fixture
def released(cli, unpacked, monkeypatch):
    """Work among the files of release 0.1, and return the outputs that it gave for them."""
    monkeypatch.chdir(unpacked)
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def released_0_2(cli, unpacked_0_2, monkeypatch):
    """Work among the files of release 0.2, and return the outputs that it gave for them."""
    monkeypatch.chdir(unpacked_0_2)
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def steps():
    """Return a list that grows with each step of training."""
    taken = []

    def count(optimizer, *_):
        if not isinstance(optimizer, LBFGS):  # which fits a temperature
            taken.append(1)

    with register_optimizer_step_post_hook(count):
        yield taken
