import hashlib
import json
import sqlite3
import zipfile
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest
from torch.optim import LBFGS
from torch.optim.optimizer import register_optimizer_step_post_hook

_PATHS_IN_A_GALLERY = [(t, c) for t in ("images", "kept") for c in ("id", "path")]
_PATHS_IN_A_GALLERY += [("steps", "added"), ("steps", "settings"), ("settings", "json")]


def _data_digest(folder, seen_as):
    """The release's digest of the images in ``folder``, had that been at ``seen_as``."""
    images = sorted(path for path in folder.rglob("*") if path.suffix in (".png", ".jpg"))
    listing = [(str(seen_as / path.relative_to(folder)), path.stat().st_size) for path in images]
    return hashlib.sha256(repr(listing).encode()).hexdigest()


def _unpack(name, folder):
    """Unpack a release's files, and make them name this folder as if written here."""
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
    for path in folder.rglob("gallery.sqlite"):
        with closing(sqlite3.connect(path)) as database, database:
            for table, column in _PATHS_IN_A_GALLERY:
                change = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
                database.execute(change, (old, str(folder)))
    return folder


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    return _unpack("files.zip", tmp_path_factory.mktemp("released").resolve())


@pytest.fixture(scope="session")
def unpacked_later(tmp_path_factory):
    return cache(lambda name: _unpack(f"files_{name}.zip", tmp_path_factory.mktemp(name).resolve()))


@pytest.fixture
def released(cli, unpacked, monkeypatch):
    """Work among the files of release 0.1, and return the outputs that it gave for them."""
    monkeypatch.chdir(unpacked)
    return json.loads(Path("expected.json").read_text())


@pytest.fixture
def release(cli, unpacked_later, version, monkeypatch):
    """Work among the files of the test's ``version``, and return the outputs that it gave."""
    monkeypatch.chdir(unpacked_later(version))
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
