"""State dicts of a user's own loop give, through every command, what the user's model gives."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import create_transform, resolve_data_config
from torch import nn

import ensemble_plugins
from ensemble_plugins.classification import wrap
from ensemble_plugins.retrieval import BIEREmbedder, MultiDepthTrunk

NAME, SMALL = "test_resnet", {"img_size": 32}
FLAGS = "--model", NAME, "--model-kwargs", "img_size=32"
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8))


def network(classes=0, **kwargs):
    model = timm.create_model(NAME, num_classes=classes, zero_init_last=False, **kwargs)
    return model.eval()


@torch.no_grad()
def output_of(model, name=NAME):
    settings = resolve_data_config(SMALL, timm.get_pretrained_cfg(name).to_dict())
    return model.eval()(create_transform(**settings)(PHOTO)[None])[0]


def answer(path, name=NAME, top_k=None, **options):
    model = ensemble_plugins.load(path, model=name, model_kwargs=SMALL, **options)
    return model.predict(PHOTO, top_k=top_k)[0]


def probabilities(record):
    return [item["score"] for item in sorted(record["top"], key=lambda item: item["label"])]


def module(**children):
    model = nn.Sequential()
    for name, child in children.items():
        model.add_module(name, child)
    return model


CLASSIFIERS = {
    "plain": lambda: network(3),
    "wrapped": lambda: wrap(network(3), diversity="adversarial", supervised_layers=["layer3"]),
    "branches that teach": lambda: module(net=wrap(network(3), objective="distillation")),
    "own head": lambda: module(backbone=network(), fc=nn.Linear(96, 3, bias=False)),
}


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_a_classifier_predicts_what_it_did(kind, tmp_path):
    model = CLASSIFIERS[kind]()
    state = model.state_dict(prefix="module._orig_mod.")
    torch.save({"state_dict": state, "epoch": 1}, tmp_path / "last.ckpt")
    expected = output_of(model).softmax(0).tolist()
    assert probabilities(answer(tmp_path / "last.ckpt", top_k=3)) == pytest.approx(expected, 1e-4)


def several_depths(**settings):
    trunk = MultiDepthTrunk(network(), **settings)
    return module(trunk=trunk, embedder=BIEREmbedder(trunk.widths, embedding_size=12))


EMBEDDERS = {
    "trunk alone": network,
    "linear": lambda: module(trunk=network(), embedder=nn.Linear(96, 8)),
    "BIER": lambda: module(trunk=network(), embedder=BIEREmbedder(96, (4, 8))),
    "several depths": several_depths,
    "named depths": lambda: several_depths(depths=["layer2"], pooling="stock"),
    "one depth": lambda: several_depths(depths=1),
}


@pytest.mark.parametrize("kind", EMBEDDERS)
def test_an_embedder_gives_the_vector_that_it_did(kind, tmp_path):
    model = EMBEDDERS[kind]()
    torch.save(model.state_dict(), tmp_path / "whole.pth")
    paths = [tmp_path / "whole.pth"]
    if kind != "trunk alone":  # as PML's trainers save it
        for name, part in model.named_children():
            torch.save(part.state_dict(), tmp_path / f"{name}_best3.pth")
        paths.append(tmp_path / "trunk_best3.pth")
    for path in paths:
        expected = F.normalize(output_of(model), dim=0)
        np.testing.assert_allclose(answer(path)["vector"], expected, atol=1e-5)


REFUSED = {
    "is not a test_resnet": lambda: timm.create_model("test_vit"),
    "does not fit": lambda: network(3, layers=(1, 1, 1, 2)),
    "averages probabilities": lambda: wrap(network(3), objective="mean_probabilities"),
    "separate networks": lambda: wrap(network(3), 2, branch_after="layer3"),
    "cannot be rebuilt": lambda: module(
        trunk=network(), embedder=nn.Sequential(nn.ReLU(), nn.Linear(96, 8))
    ),
    "give their mean and std": lambda: network(3, in_chans=1),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_compute_something_else_is_refused(message, tmp_path):
    torch.save(REFUSED[message]().state_dict(), tmp_path / "weights.pth")
    with pytest.raises(ValueError, match=message):
        answer(tmp_path / "weights.pth")


def test_a_state_dict_becomes_a_table_and_an_onnx_file_that_describes_itself(cli):
    model, names = wrap(network(3)), ["=1+1", "café, black", "-1"]
    torch.save(model.state_dict(), "weights.pth")
    Path("labels.txt").write_text("\r\n".join(names), "utf-8-sig")
    PHOTO.save("@photo.png")
    assert "--model resnet18" in cli.error("export", "weights.pth", "exported")
    cli("export", "weights.pth", "exported", "--onnx", "--labels", "labels.txt", *FLAGS)
    assert "already says" in cli.error("predict", "exported", "@photo.png", *FLAGS)

    content = Path("exported/model.onnx").read_bytes()
    assert str(Path(timm.__file__).parent).encode() not in content
    session = onnxruntime.InferenceSession(content)
    facts = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    inputs = create_transform(**facts["preprocessing"])(PHOTO)[None].numpy()
    np.testing.assert_allclose(
        session.run(["logits"], {"input": inputs})[0][0], output_of(model), atol=1e-4
    )
    assert facts["classes"] == names

    table = cli("predict", "exported", "@photo.png", "--format", "csv", "--top-k", 3)
    (row,) = csv.DictReader(io.StringIO(table))
    found = {row[f"label{rank}"]: float(row[f"score{rank}"]) for rank in ("", "_2", "_3")}
    expected = zip(["'=1+1", *names[1:]], output_of(model).softmax(0).tolist(), strict=True)
    assert (row["path"], found) == ("'@photo.png", pytest.approx(dict(expected), abs=1e-5))
    for labels, message in [(["a", "b"], "has 3 classes"), (["a", "b", "a"], "'a' 2 times")]:
        with pytest.raises(ValueError, match=message):
            answer("weights.pth", labels=labels)


@pytest.mark.parametrize("build", [CLASSIFIERS["wrapped"], EMBEDDERS["BIER"], several_depths])
def test_state_dicts_merge_into_their_mean(cli, build):
    model = build()
    mean = {key: value.clone() for key, value in model.state_dict().items()}
    for name, factor in (("a.pth", 0.98), ("b.pth", 1.02)):
        scaled = {k: v * factor if v.is_floating_point() else v for k, v in mean.items()}
        torch.save(scaled, name)
    cli("merge", "a.pth", "b.pth", "--work-dir", "merged", *FLAGS)
    merged = ensemble_plugins.load("merged/final.pth")
    if merged.job == "retrieval":
        np.testing.assert_allclose(merged.predict(PHOTO)[0]["vector"], output_of(model), atol=1e-4)
    else:
        expected = pytest.approx(output_of(model).softmax(0).tolist(), abs=1e-4)
        assert probabilities(merged.predict(PHOTO, top_k=3)[0]) == expected


def test_a_backbone_and_a_linear_layer_in_a_sequential_load(cli):
    backbone = timm.create_model("test_resnet", num_classes=0)
    model = torch.nn.Sequential(backbone, torch.nn.Linear(backbone.num_features, 2)).eval()
    torch.save(model.state_dict(), "weights.pth")
    ensemble_plugins.export("weights.pth", "exported", model="test_resnet", labels=["a", "b"])
    images = torch.randn(2, 3, 32, 32)
    exported = timm.create_model("local-dir:exported", pretrained=True).eval()
    torch.testing.assert_close(exported(images), model(images))
