import pytest
from PIL import Image

from ensemble_plugins.io import inspection, parallel, remembered


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """Return the paths that are decoded, by a process that has a cache folder of its own."""
    read, inspect = [], inspection.inspect_image
    monkeypatch.setattr(remembered, "user_cache_path", lambda *_, **__: tmp_path)
    monkeypatch.setattr(inspection, "inspect_image", lambda p: read.append(p) or inspect(p))
    monkeypatch.setattr(parallel, "cores_at_hand", lambda: 3)
    return read


def as_a_new_command(paths):
    inspection._KNOWN.clear()
    return inspection.inspect_images(paths)


def test_a_later_command_reads_only_the_files_that_changed(tmp_path, write_classes, reads):
    paths = sorted(write_classes(tmp_path / "data").glob("*/*.png"))
    assert as_a_new_command(paths) == [inspection.inspect_image(path) for path in paths]
    reads.clear()
    Image.new("RGB", (5, 7)).save(paths[3])
    assert as_a_new_command(paths)[3].size == (5, 7)
    assert reads == [paths[3]]


def test_a_damaged_cache_changes_no_result(tmp_path, write_classes, reads):
    paths = sorted(write_classes(tmp_path / "data").glob("*/*.png"))
    expected = as_a_new_command(paths)
    next(tmp_path.glob("*.sqlite")).write_bytes(b"no database" * 100)
    assert as_a_new_command(paths) == expected


def test_a_rank_starts_at_its_own_share(tmp_path, write_classes, reads, monkeypatch):
    paths = sorted(write_classes(tmp_path / "data").glob("*/*.png"))
    monkeypatch.setattr(inspection, "_AT_ONCE", 4)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    as_a_new_command(paths)
    assert set(reads[:12]) == set(paths[12:])
