import hashlib
import json
import zipfile
from pathlib import Path

import pytest


def _data_digest(folder, seen_as):
    """The release's digest of the images in ``folder``, had that been at ``seen_as``."""
    images = sorted(path for path in folder.rglob("*") if path.suffix in (".png", ".jpg"))
    listing = [(str(seen_as / path.relative_to(folder)), path.stat().st_size) for path in images]
    return hashlib.sha256(repr(listing).encode()).hexdigest()


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    """Unpack the release's files, and make their JSON name this folder as if written here."""
    folder = tmp_path_factory.mktemp("released").resolve()
    with zipfile.ZipFile(Path(__file__).with_name("files.zip")) as archive:
        archive.extractall(folder)
    old = json.loads((folder / "expected.json").read_text())["folder"]
    changes = {old: str(folder)}
    for name in ("photos", "faces", "coco"):
        data = folder / name
        changes[_data_digest(data, Path(old, name))] = _data_digest(data, data)
    for path in folder.rglob("*.json"):
        text = path.read_text()
        for before, after in changes.items():
            text = text.replace(before, after)
        path.write_text(text)
    return folder


@pytest.fixture
def released(cli, unpacked, monkeypatch):
    """Work among the release's files, and return the outputs that it gave for them."""
    monkeypatch.chdir(unpacked)
    return json.loads(Path("expected.json").read_text())
