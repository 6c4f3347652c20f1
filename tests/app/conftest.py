import pytest

from ensemble_plugins.app.api.galleries import update_index


@pytest.fixture
def model(demo_run):
    return demo_run("retrieval") / "final.pth"


@pytest.fixture
def photos(tmp_path, write_classes):
    return write_classes(tmp_path / "photos")


@pytest.fixture
def index(model, photos, tmp_path):
    update_index(model, photos, tmp_path / "index", None, "cpu")
    return tmp_path / "index"
