"""The resized copies of a user's photos outlive no command."""

import os
import signal

import pytest
from PIL import Image

from ensemble_plugins.io import resized


@pytest.fixture
def keep_one(tmp_path, monkeypatch):
    """Return a function that has a copy kept, and returns how many there are."""
    monkeypatch.setattr(resized, "_SECONDS_TO_OPEN", -1)
    monkeypatch.setattr(resized, "_LEAST_FREE_BYTES", 0)
    (photo := tmp_path / "photo.png").touch()

    def keep():
        (copies := resized.current_copies()).get(photo, "", lambda: Image.new("RGB", (4, 4)))
        return len([*copies.folder.glob("*")])

    return keep


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_ends_the_process_and_leaves_no_copy(tmp_path, keep_one, name):
    number, run = getattr(signal, name), tmp_path / "run"
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGHUP, signal.SIG_DFL)  # which nohup changes
            with resized.keeping_copies(run):
                if keep_one():
                    signal.raise_signal(number)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -number
    if name == "SIGKILL":
        with resized.keeping_copies(run):
            pass
    assert not [*run.iterdir()]


def test_nothing_stays_and_a_late_worker_adds_nothing(tmp_path, keep_one):
    handler = signal.getsignal(signal.SIGTERM)
    with resized.keeping_copies(tmp_path / "runs/a"):
        copies = resized.current_copies()
        assert keep_one() == 1
    copies.get(tmp_path / "photo.png", "", lambda: Image.new("RGB", (4, 4)))
    assert [path.name for path in tmp_path.iterdir()] == ["photo.png"]
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_folder_without_our_mark_is_left_alone(tmp_path, keep_one):
    (theirs := tmp_path / resized.FOLDER / "images").mkdir(parents=True)
    (theirs / "a.png").touch()
    with resized.keeping_copies(tmp_path):
        keep_one()
    assert [*theirs.iterdir()] == [theirs / "a.png"]
