import pytest

# A plain, quick recipe, whatever the demo's own is.
PLAIN = """
_base_ = {base!r}
model = dict(name="test_resnet", ensemble=None)
train_dataloader = dict(batch_size=8)
train_cfg = dict(max_epochs=2)
amp = False
"""


@pytest.fixture
def plain(cli, tmp_path, write_classes, request):
    """Write ``plain.py`` and ``data``, and return the arguments that name them."""
    write_classes(tmp_path / "data", classes=3, images=15)
    base = request.config.rootpath / "configs/_base_/classification.py"
    (tmp_path / "plain.py").write_text(PLAIN.format(base=str(base)))
    return "plain.py", "--data", "data"
