import sqlite3
from contextlib import closing
from pathlib import PureWindowsPath

import pytest

from ensemble_plugins.io.databases import address


@pytest.mark.parametrize(
    ("path", "uri"),
    [(r"\\server\share\a b", "file:////server/share/a%20b"), (r"C:\a", "file:///C:/a")],
)
def test_a_windows_server_is_part_of_the_path(path, uri):
    assert address(PureWindowsPath(path), "rw") == f"{uri}?mode=rw"


def test_sqlite_takes_a_network_path_in_that_form(tmp_path):
    if not tmp_path.as_posix().startswith("/"):
        pytest.skip("takes a POSIX folder for a server's")
    uri = address(PureWindowsPath(f"/{tmp_path}/a?.sqlite"), "rwc")
    with closing(sqlite3.connect(uri, uri=True)):
        assert (tmp_path / "a?.sqlite").exists()
