"""Models as timm stores them, as teachers and under ``load``."""

from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import create_transform, resolve_input_data_config
from timm.models._hub import save_for_hf

import ensemble_plugins
from ensemble_plugins import Teachers

PHOTO = Image.merge("RGB", [Image.linear_gradient("L").rotate(90 * n) for n in range(3)])


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Save a network in the folder ``me/model``, which also stands for that Hub repository."""
    monkeypatch.chdir(tmp_path)

    def download(repo_id, filename, **_):
        return str(Path(repo_id, filename).resolve(strict=True))

    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)

    def write(name, config=None, safe=True, **keywords):
        network = timm.create_model(name, **keywords).eval()
        save_for_hf(network, "me/model", config, safe_serialization=safe)
        return network

    return write


def as_input(network):
    config = resolve_input_data_config(network)
    photo = PHOTO.convert("L" if config["input_size"][0] == 1 else "RGB")
    return create_transform(**config)(photo)[None]


@pytest.mark.parametrize("source", ["me/model", "local-dir:me/model", "hf-hub:me/model"])
@pytest.mark.parametrize(
    ("name", "keywords"), [("test_resnet", {"in_chans": 1}), ("test_vit", {"img_size": (32, 48)})]
)
def test_a_classifier_teaches_and_predicts_as_under_timm(save, source, name, keywords):
    config, safe = {"label_names": {0: "a", 2: "c"}}, source != "me/model"
    network = save(name, config, safe, num_classes=3, **keywords)
    images, teachers = as_input(network), Teachers(source, network.pretrained_cfg)
    torch.testing.assert_close(teachers.outputs(images), [network(images)])
    assert teachers.teachers[0].classes == ["a", "1", "c"]
    (record,) = ensemble_plugins.load(source, device="cpu").predict(PHOTO, top_k=3)
    expected = dict(zip("a1c", network(images)[0].softmax(0).tolist(), strict=True))
    assert {each["label"]: each["score"] for each in record["top"]} == pytest.approx(expected, 1e-4)


def test_a_backbone_teaches_at_the_given_size_and_loads_as_an_embedder(save):
    network = save("test_vit", num_classes=0)
    teachers = Teachers("hf-hub:me/model", size=60)
    assert (teachers.teachers[0].size, teachers.widths) == ((64, 64), [network.num_features])
    (record,) = ensemble_plugins.load("me/model", device="cpu").predict(PHOTO)
    expected = F.normalize(network(as_input(network)))[0]
    torch.testing.assert_close(torch.tensor(record["vector"]), expected, atol=1e-4, rtol=0)


def test_a_multi_label_export_keeps_its_thresholds_under_timms_names(save):
    save("test_resnet", {"label_names": ["a", "b"], "thresholds": [0.0, 1.0]}, num_classes=2)
    assert ensemble_plugins.load("hf-hub:me/model").predict(PHOTO)[0]["labels"] == ["a"]
    ensemble_plugins.export("me/model", "export")
    assert ensemble_plugins.load("local-dir:export").predict(PHOTO)[0]["labels"] == ["a"]
    assert Teachers("local-dir:export").teachers[0].classes == ["a", "b"]


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("marker"),)


@pytest.mark.parametrize("opener", [Teachers, ensemble_plugins.load])
@pytest.mark.parametrize("source", ["me/model", "local-dir:missing", "hf-hub:me/missing"])
def test_what_timm_cannot_open_is_refused_and_runs_no_code(save, opener, source):
    save("test_resnet", safe=False)
    torch.save(Payload(), "me/model/pytorch_model.bin")
    with pytest.raises(ValueError, match=f"cannot open .*{source}"):
        opener(source)
    assert not Path("marker").exists()
