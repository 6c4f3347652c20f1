"""State dicts of a user's own loop give, through every command, what the user's model gives."""

import argparse
import copy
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
from torch.optim.swa_utils import AveragedModel

import ensemble_plugins
from ensemble_plugins.classification import wrap
from ensemble_plugins.retrieval import BIEREmbedder, MultiDepthTrunk

NAME, SMALL = "test_resnet", {"img_size": 32}
POOLED = {"img_size": 96}  # at 32 the last map is one pixel, which every pooling leaves as it is
FLAGS = "--model", NAME, "--model-kwargs", "img_size=32"
PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8))


def network(classes=0, **kwargs):
    model = timm.create_model(NAME, num_classes=classes, zero_init_last=False, **kwargs)
    return model.eval()


@torch.no_grad()
def output_of(model, name=NAME, size=SMALL):
    settings = resolve_data_config(size, timm.get_pretrained_cfg(name).to_dict())
    return model.eval()(create_transform(**settings)(PHOTO)[None])[0]


def answer(path, name=NAME, top_k=None, size=SMALL, **options):
    model = ensemble_plugins.load(path, model=name, model_kwargs=size, **options)
    return model.predict(PHOTO, top_k=top_k)[0]


def probabilities(record):
    return [item["score"] for item in sorted(record["top"], key=lambda item: item["label"])]


def module(**children):
    model = nn.Sequential()
    for name, child in children.items():
        model.add_module(name, child)
    return model


def replacing(model, **layers):
    for name, layer in layers.items():
        model.set_submodule(name.replace("__", "."), layer)
    return model


def dropout_and_linear(outputs, inputs=96):
    return nn.Sequential(nn.Dropout(), nn.Linear(inputs, outputs))


class GeM(nn.Module):
    def __init__(self, p=4.5, flatten=True):
        super().__init__()
        self.p, self.flatten = nn.Parameter(torch.ones(1) * p), flatten

    def forward(self, x):
        pooled = F.avg_pool2d(x.clamp(min=1e-6).pow(self.p), x.shape[-2:]).pow(1 / self.p)
        return pooled.flatten(1) if self.flatten else pooled


class Holding(nn.Identity):
    """Has tensors that the model's output does not pass through."""

    def __init__(self, **tensors):
        super().__init__()
        for name, value in tensors.items():
            self.register_buffer(name, value)


def margin(width):
    return Holding(weight=torch.randn(10, width), s=torch.tensor(30.0))


CLASSIFIERS = {
    "dropout in the classifier": lambda: replacing(network(), fc=dropout_and_linear(3)),
    "dropout in its own head": lambda: module(backbone=network(), head=dropout_and_linear(3)),
    "with a centre loss": lambda: module(net=network(3), aux=Holding(centers=torch.ones(3, 96))),
    "held as the teacher": lambda: module(teacher=module(net=network(), fc=nn.Linear(96, 3))),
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
    "dropout": lambda: module(trunk=network(), embedder=dropout_and_linear(8)),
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


def maps():
    return network(global_pool="")


HEADS = {
    "GeM": lambda: module(backbone=maps(), pool=GeM()),
    "GeM in the network": lambda: replacing(network(), global_pool=GeM()),
    "GeM by channel": lambda: module(backbone=maps(), gem=GeM(2 + torch.rand(96, 1, 1))),
    "GeM in a row": lambda: nn.Sequential(maps(), GeM(), nn.Flatten(), nn.Linear(96, 8)),
    "ArcFace": lambda: module(backbone=network(), margin=margin(96)),
    "ArcFace after fc": lambda: module(net=maps(), pool=GeM(), fc=nn.Linear(96, 8), arc=margin(8)),
    "ArcFace after timm's fc": lambda: module(net=network(8), metric_fc=margin(8)),
    "an optimal layer": lambda: module(net=network(), optimal_projection=nn.Linear(96, 8)),
    "a temperature": lambda: module(net=network(), out=Holding(logit_scale=torch.tensor(4.6))),
}


@pytest.mark.parametrize("kind", HEADS)
def test_each_tensor_of_an_embedder_plays_its_own_part(kind, tmp_path):
    torch.save((model := HEADS[kind]()).state_dict(), path := tmp_path / "weights.pth")
    expected = F.normalize(output_of(model, size=POOLED), dim=0)
    np.testing.assert_allclose(answer(path, size=POOLED)["vector"], expected, atol=1e-5)


def test_gem_is_exported_and_stays_before_the_layers_of_a_head(cli):
    name = "test_convnext"
    model = replacing(timm.create_model(name, num_classes=0), head__global_pool=GeM(flatten=False))
    torch.save(model.state_dict(), "weights.pth")
    ensemble_plugins.export("weights.pth", "exported", model=name, model_kwargs=POOLED)
    expected = F.normalize(output_of(model, name, POOLED), dim=0)
    (record,) = ensemble_plugins.load("exported").predict(PHOTO)
    np.testing.assert_allclose(record["vector"], expected, atol=1e-5)
    assert json.loads(Path("exported/network.json").read_text())["format_version"] == 2


@pytest.mark.parametrize(
    "keys",
    [
        ("model", "projection"),
        ("state_dict", "neck"),
        ("a", "model"),
        ("model", "predictions"),
        ("model", "meta_head"),
    ],
)
def test_a_projection_that_is_saved_beside_the_network_is_used(keys, tmp_path):
    model = nn.Sequential(network(), nn.Linear(96, 16))
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.randn(1, 3, 32, 32)).sum().backward()
    optimiser.step()
    content = {key: part.state_dict() for key, part in zip(keys, model, strict=True)} | {
        "opt": optimiser.state_dict(),
        "loss_func": {"W": torch.randn(16, 10)},
        "best_top1": torch.tensor(0.9),
        "val_acc": np.random.default_rng(0).random(5),
        "rng": {"torch": torch.get_rng_state(), "numpy": np.random.RandomState(0).get_state()},
    }
    torch.save(content, tmp_path / "weights.pth")
    expected = F.normalize(output_of(model), dim=0)
    np.testing.assert_allclose(answer(tmp_path / "weights.pth")["vector"], expected, atol=1e-5)


def parameters_of(model):
    return {name: value.detach() for name, value in model.named_parameters()}


def updated(model):
    (average := AveragedModel(model)).update_parameters(model)
    return average.state_dict()


AVERAGES = {
    **{
        key: lambda live, ema, key=key: {"model": live.state_dict(), key: ema.state_dict()}
        for key in ("ema", "ema_state_dict", "ema_model", "modelEMA", "shadow", "avg_model")
    },
    "AveragedModel": lambda live, ema: {"net": live.state_dict(), "swa_model": updated(ema)},
    "not yet updated": lambda live, ema: {
        "model": ema.state_dict(),
        "ema": AveragedModel(live).state_dict(),
    },
    "parameters alone": lambda live, ema: {"model": live.state_dict(), "ema": parameters_of(ema)},
    "a list": lambda live, ema: {
        "model_state_dict": live.state_dict(),
        "ema": {"decay": 0.9, "shadow_params": [*parameters_of(ema).values()]},
    },
    "a callback": lambda live, ema: {
        "state_dict": live.state_dict(prefix="model."),
        "callbacks": {
            "ModelCheckpoint{'monitor': 'acc'}": {"best_model_score": torch.tensor(0.5)},
            "EMACallback{'decay': 0.99}": {"state": ema.state_dict()},
        },
    },
    "with the optimiser": lambda live, ema: {
        "state_dict": live.state_dict(),
        "optimizer_states": [{"opt": {"param_groups": []}, "ema": [*parameters_of(ema).values()]}],
    },
    "with its online model": lambda live, ema: {
        "state_dict": module(net=live, ema=module(online_model=live, ema_model=ema)).state_dict()
    },
    "beside the best epoch": lambda live, ema: {
        "best": live.state_dict(),
        "model": copy.deepcopy(live.state_dict()),
        "ema": ema.state_dict(),
    },
    "swapped by mmengine": lambda live, ema: {
        "meta": {},
        "state_dict": ema.state_dict(),
        "ema_state_dict": {"steps": torch.tensor(5), **live.state_dict(prefix="module.")},
    },
}


@pytest.mark.parametrize("layout", AVERAGES)
def test_averaged_weights_are_used_wherever_they_are(layout, tmp_path):
    live, ema = (module(backbone=network(), fc=nn.Linear(96, 3)) for _ in range(2))
    torch.save(AVERAGES[layout](live, ema), tmp_path / "last.ckpt")
    expected = output_of(ema).softmax(0).tolist()
    assert probabilities(answer(tmp_path / "last.ckpt", top_k=3)) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("labels", "names"),
    [(None, ["0", "1"]), (["ok", "bad"], ["ok", "bad"]), (["cat"], ["not cat", "cat"])],
)
def test_one_output_is_read_as_a_sigmoid(cli, labels, names):
    torch.save((model := network(1)).state_dict(), "own.pth")
    args = argparse.Namespace(num_classes=1, img_size=32)
    torch.save({"arch": NAME, "args": args, "state_dict": model.state_dict()}, "timm.pth")
    ensemble_plugins.export("own.pth", "exported", model=NAME, model_kwargs=SMALL, labels=labels)
    chance = output_of(model).sigmoid().item()
    for loaded in (
        ensemble_plugins.load("exported"),
        ensemble_plugins.load("timm.pth", labels=labels),
    ):
        found = {item["label"]: item["score"] for item in loaded.predict(PHOTO, top_k=2)[0]["top"]}
        assert found == pytest.approx({names[0]: 1 - chance, names[1]: chance}, abs=1e-5)


def test_a_model_that_normalises_its_input_keeps_its_mean_and_std(tmp_path):
    mean, std = torch.tensor([[0.1, 0.2, 0.3], [0.5, 0.6, 0.7]]).view(2, 1, 3, 1, 1)
    model = module(scaling=Holding(mean=mean, std=std), net=network(3))
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    settings = resolve_data_config(SMALL | {"mean": [0.0], "std": [1.0]}, model=model.net)
    expected = model((create_transform(**settings)(PHOTO) - mean) / std)[0].softmax(0).tolist()
    assert probabilities(answer(tmp_path / "weights.pth", top_k=3)) == pytest.approx(expected, 1e-4)


def beside(model, **entries):
    return {"model": model.state_dict(), **entries}


NAMED = {
    "pool.p": lambda: module(net=maps(), pool=GeM(), fc=nn.Linear(96, 3)).state_dict(),
    "neck.running_mean": lambda: beside(
        network(), neck=nn.BatchNorm1d(96, affine=False).state_dict()
    ),
    "calibration.temperature": lambda: beside(
        network(3), calibration={"temperature": torch.ones(1)}
    ),
    "calibrator.T": lambda: beside(network(3), calibrator={"T": torch.ones(1)}),
    "pool.power": lambda: beside(network(), pool={"power": torch.tensor(3.0)}),
    "smoothed": lambda: beside(network(3), smoothed=network(3).state_dict()),
    "whitening": lambda: beside(network(), whitening=np.eye(96)),
    "heads.1.weight": lambda: beside(
        network(), heads=[nn.Linear(96, 2).state_dict() for _ in "ab"]
    ),
    "beside.fc.weight": lambda: beside(network(3), fc=nn.Linear(3, 3).state_dict()),
    "ema.0": lambda: beside(network(3), ema=[torch.ones(7)]),
    "arcface.fc.weight": lambda: beside(network(), arcface={"fc.weight": torch.ones(8, 96)}),
    "two averages, 'ema' and 'swa'": lambda: beside(
        network(3), ema=network(3).state_dict(), swa=network(3).state_dict()
    ),
}


@pytest.mark.parametrize("name", NAMED)
def test_a_tensor_that_cannot_be_used_is_refused_by_name(name, tmp_path):
    torch.save(NAMED[name](), tmp_path / "weights.pth")
    with pytest.raises(ValueError, match=name):
        answer(tmp_path / "weights.pth")


@pytest.mark.parametrize("head", [{"pool": GeM()}, {"out": dropout_and_linear(8, 64)}])
def test_an_order_of_layers_that_the_file_does_not_show_is_not_guessed(head, tmp_path):
    backbone = timm.create_model("test_convnext", num_classes=0)
    torch.save(module(backbone=backbone, **head).state_dict(), tmp_path / "weights.pth")
    with pytest.raises(ValueError, match=rf"{min(head)}\..*does not say whether"):
        answer(tmp_path / "weights.pth", "test_convnext")


def test_what_the_user_names_is_ignored(tmp_path):
    model, path = network(), tmp_path / "weights.pth"
    torch.save(beside(model, gallery={"vectors": torch.randn(5, 96)}), path)
    loaded = ensemble_plugins.load(path, model=NAME, model_kwargs=SMALL | {"ignore": ["gallery"]})
    expected = F.normalize(output_of(model), dim=0)
    np.testing.assert_allclose(loaded.predict(PHOTO)[0]["vector"], expected, atol=1e-5)


def test_a_merge_by_a_config_drops_no_layer(cli):
    for name in ("a.pth", "b.pth"):
        torch.save(module(net=replacing(network(3), global_pool=GeM())).state_dict(), name)
    options = "--config", "classification/split_head_demo", "--work-dir", "merged"
    assert "global_pool.p" in cli.error("merge", "a.pth", "b.pth", *options)


REFUSED = {
    "is not a test_resnet": lambda: timm.create_model("test_vit"),
    "does not fit": lambda: network(3, layers=(1, 1, 1, 2)),
    "averages probabilities": lambda: wrap(network(3), objective="mean_probabilities"),
    "separate networks": lambda: wrap(network(3), 2, branch_after="layer3"),
    "cannot be rebuilt": lambda: module(
        trunk=network(), embedder=nn.Sequential(nn.Linear(96, 8), nn.ReLU(), nn.Linear(8, 8))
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
