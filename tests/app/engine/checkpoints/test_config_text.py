import sys

from hypothesis import given
from hypothesis import strategies as st
from mmengine import Config

from ensemble_plugins.app.engine.checkpoints.checkpoint import config_text, parse_config
from ensemble_plugins.app.jobs.detection.export.folder import write_export

NAMES = ["{{$HOME:x}}", "{{fileDirname}}", "{{ _base_.model }}", "{{{ fileExtname }}}", "a\\{{'"]


@given(st.lists(st.sampled_from([*NAMES, "{", "}", " ", "\n", '"', "é"])).map("".join))
def test_any_text_is_read_back_as_it_was(text):
    config = {"data_root": text, "metainfo": {"classes": [text], text: 1}}
    assert parse_config(config_text(config)) == config
    assert Config.fromstring(config_text(config), ".py").to_dict() == config


def test_an_exports_classes_and_folder_stay_text(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", path := [*sys.path])
    (folder := tmp_path / 'the "best" {{$HOME:x}}').mkdir()
    written = write_export(folder, {"model": {}, "metainfo": {"classes": NAMES}}, NAMES, {})
    assert Config.fromfile(folder / "config.py", import_custom_modules=False).metainfo == {
        "classes": NAMES
    }
    assert path[-1] == str(folder)
    assert Config.fromstring(written.meta["cfg"], ".py").metainfo.classes == NAMES
