import pytest

from ensemble_plugins.io.progress import Progress


@pytest.mark.parametrize(
    ("total", "done", "once", "left"),
    [
        (100, 5, 0, "0:01:35"),
        (100, 5, 20, "0:01:55"),
        (100, 10, 40, "0:01:30"),
        (100, 50, 40, "0:00:50"),
        (8, 5, 20, "0:00:15"),
    ],
)
def test_the_first_epochs_own_work_is_not_expected_of_later_ones(
    monkeypatch, capsys, total, done, once, left
):
    """A step takes a second, and in the first epoch perhaps four more."""
    monkeypatch.setattr("ensemble_plugins.io.progress.SECONDS_BETWEEN_LINES", 0)
    with monkeypatch.context() as patch:
        patch.setattr("time.monotonic", iter([0, 0, done + once]).__next__)
        Progress("train", total, epoch=10).update(done, once=once)
    assert capsys.readouterr().err == f"train: {done}/{total}, {left} left\n"
