"""From a table of several labels an image to the service. Each label lights one colour channel."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import average_precision_score, f1_score

import ensemble_plugins
from ensemble_plugins.app.jobs.classification.multi_label import fit_thresholds
from ensemble_plugins.classification.ensemble.distillation import LogitDistillation
from ensemble_plugins.teachers.committee import Examples, fit_committee
from ensemble_plugins.teachers.teacher import Teacher

NAMES = ["=red", "blue", "green"]
CONFIG = "classification/split_head_demo"
QUICK = ["--cfg-options", "train_cfg.max_epochs=1", "amp=False", "train_dataloader.batch_size=8"]


@pytest.fixture
def table(cli):
    """Write the data, and return the labels of its test images."""
    random, rows = np.random.default_rng(0), [["id", "split", *NAMES]]
    truth = random.random((112, 3)) < (0.2, 0.4, 0.5)
    for number, own in enumerate(truth):
        split = "train" if number < 48 else "val" if number < 88 else "test"
        Path(split).mkdir(exist_ok=True)
        pixels = random.integers(150, size=(32, 32, 3)) + 100 * own
        Image.fromarray(pixels.astype(np.uint8)).save(f"{split}/{number:03d}.png")
        rows.append([number, split, *own.astype(int)])
    Path("t.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    return truth[88:]


def test_a_table_goes_to_a_csv_and_to_onnx(cli, table):
    metrics = cli.json(
        "train", CONFIG, "--data", "t.csv", "--work-dir", "run", *QUICK, "train_cfg.max_epochs=4"
    )
    assert "map: " in Path("run/report.html").read_text("utf-8")
    cli("export", "run/final.pth", "export", "--onnx")
    records = cli.lines("predict", "export", "test", "--draw", "drawn")
    scores = np.array([[record["scores"][name] for name in NAMES] for record in records])
    said = np.array([[name in record["labels"] for name in NAMES] for record in records])
    assert metrics["map"] == pytest.approx(average_precision_score(table, scores))
    assert metrics["map"] > 0.9
    for mean in "macro", "micro":
        assert metrics[f"{mean}_f1"] == pytest.approx(f1_score(table, said, average=mean))
    again = cli.json("test", CONFIG, "run/final.pth", "--data", "t.csv", "--work-dir", "again")
    assert (again["map"], again["macro_f1"]) == (metrics["map"], metrics["macro_f1"])

    rows = csv.DictReader(io.StringIO(cli("predict", "run/final.pth", "test", "--format", "csv")))
    assert [row["labels"].lstrip("'") for row in rows] == [";".join(r["labels"]) for r in records]
    session = onnxruntime.InferenceSession("export/model.onnx")
    facts = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert facts["thresholds"] == [*metrics["calibration"]["thresholds"].values()] != [0.5] * 3
    image = timm.data.create_transform(**facts["preprocessing"])(Image.open(records[0]["path"]))
    (logits,) = session.run(["logits"], {"input": image[None].numpy()})
    assert 1 / (1 + np.exp(-logits[0])) == pytest.approx(scores[0], abs=1e-4)
    assert (said == (scores >= facts["thresholds"])).all()


def test_a_comparison_is_by_map_and_a_merge_keeps_the_kind(cli, table):
    cli("compare", CONFIG, "--data", "t.csv", "--work-dir", "run", "--seeds", "1", *QUICK)
    comparison = json.loads(Path("run/comparison.json").read_text())
    assert comparison["metric"] == "map"
    members = [f"run/{comparison[arm]['runs'][0]}/final.pth" for arm in ("baseline", "ensemble")]
    merged = cli.json(
        "merge", *members, "--data", "t.csv", "--work-dir", "merged", "--method", "distil"
    )
    assert [*merged["calibration"]["thresholds"]] == NAMES


def test_teachers_label_the_unlabelled_rows(cli, table, monkeypatch):
    blind = Teacher(torch.nn.Sequential(torch.nn.Threshold(99, 0), torch.nn.Flatten()), {}, (4, 4))
    monkeypatch.setattr(
        "ensemble_plugins.app.engine.teaching.fitting._frozen_student", lambda _: blind
    )
    cli(
        "train",
        CONFIG,
        "--data",
        "t.csv",
        "--work-dir",
        "teacher",
        *QUICK,
        "train_cfg.max_epochs=4",
    )
    lines = Path("t.csv").read_text().split("\n")
    lines[1:17] = [",".join(line.split(",")[:2]) + ",,," for line in lines[1:17]]
    Path("t.csv").write_text("\n".join(lines))
    options = "--teacher", "teacher/final.pth", *QUICK, "model.mixup=0.2", "linear_probe=True"
    metrics = cli.json(
        "train",
        CONFIG,
        "--data",
        "t.csv",
        "--work-dir",
        "run",
        *options,
        "optim_wrapper.optimizer.lr=auto",
    )
    assert metrics["teachers"]["unlabelled_images"] == 16
    assert metrics["teachers"]["members"][0]["weight"] == 1
    logs = [json.loads(line) for p in Path("run").rglob("scalars.json") for line in p.open()]
    assert min(log["loss"] for log in logs if "loss" in log) > 0


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_state_dict_can_be_declared_multi_label(cli, table, outputs):
    network = timm.create_model("test_resnet", num_classes=outputs).eval()
    network.fc.bias.data = torch.tensor([0.3, -2.0, 1.0])[:outputs]
    network.fc.weight.data.zero_()
    torch.save(network.state_dict(), "own.pth")
    ensemble_plugins.export(
        "own.pth", "export", model="test_resnet", labels=NAMES[:outputs], multi_label=True
    )
    (record,) = cli.lines("predict", "export", "test/088.png")
    assert [*record["scores"].values()] == pytest.approx(network.fc.bias.sigmoid().tolist())
    assert record["labels"] == (["green", "=red"] if outputs > 1 else ["=red"])
    (strict,) = cli.lines(
        "predict",
        "own.pth",
        "test/088.png",
        "--model",
        "test_resnet",
        "--multi-label",
        "--threshold",
        0.7,
    )
    assert strict["labels"] == ["2"] * (outputs > 1)
    assert "drop --no-multi-label" in cli.error("predict", "export", "test", "--no-multi-label")


def test_a_threshold_is_the_best_for_its_label_unless_that_is_rare():
    labels = (torch.rand(300, 3) < torch.tensor([0.5, 0.1, 0.01])).float()
    logits = torch.randn(300, 3) + 2 * labels - torch.tensor([0, 3, 3])
    thresholds, scores = fit_thresholds(logits, labels), logits.double().sigmoid()

    def best_f1(truth, said):
        hits = said[:, None] <= said
        return (2 * (hits * truth).sum(1) / (hits.sum(1) + truth.sum())).max()

    own = [(labels[:, 0], scores[:, 0]), (labels[:, 1], scores[:, 1])]
    for (truth, said), least in zip(
        [*own, (labels.flatten(), scores.flatten())], thresholds, strict=True
    ):
        assert f1_score(truth, said >= least) == pytest.approx(best_f1(truth, said))


def test_a_committee_gives_each_label_its_own_probability():
    labels = (torch.rand(400, 4) < torch.tensor([0.05, 0.1, 0.6, 0.9])).long()
    vectors = [labels + 0.7 * torch.randn(400, 4), torch.randn(400, 4)]
    committee = fit_committee(Examples(vectors, labels), None, 4, [False])
    said = committee.probabilities(vectors[:1])
    assert said.mean(0).tolist() == pytest.approx(labels.float().mean(0).tolist(), abs=0.15)


def test_distillation_of_sigmoids_sees_a_shift_that_a_softmax_does_not():
    teacher, images = torch.nn.Linear(2, 3), torch.randn(4, 2)
    loss = LogitDistillation(teacher, [teacher], temperature=1, multi_label=True)
    wanted = torch.distributions.Bernoulli(logits=(logits := teacher(images)))
    expected = torch.distributions.kl_divergence(wanted, type(wanted)(logits=logits + 1))
    assert loss(images, logits + 1, None) == pytest.approx(expected.sum(1).mean().item(), rel=1e-4)
