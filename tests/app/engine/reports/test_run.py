"""The report of one run, and what it says when a run has gone wrong."""

import json
from pathlib import Path

import pytest
import torch
from bs4 import BeautifulSoup
from sklearn import metrics as reference

import ensemble_plugins
from ensemble_plugins.app.jobs.classification.metric import EnsembleAccuracy
from ensemble_plugins.app.jobs.classification.model import TimmClassifier
from ensemble_plugins.app.jobs.classification.pictures import findings


def scored(logits, labels):
    metric = EnsembleAccuracy()
    metric.dataset_meta = {"classes": [*"abcd"][: logits.shape[1]]}
    rows = [{"row": (row, row[None], label)} for row, label in zip(logits, labels, strict=True)]
    metric.process({"data_samples": {"path": [*map(str, range(len(rows)))]}}, rows)
    return metric, metric.evaluate(len(rows))


def test_the_scores_by_class_are_scikit_learns():
    logits, labels = torch.randn(200, 4), torch.randint(6, (200,)).clamp(max=3)
    metric, scores = scored(logits, labels)
    said = logits.argmax(1)
    assert scores["balanced_accuracy"] == pytest.approx(
        reference.balanced_accuracy_score(labels, said)
    )
    *rates, counts = reference.precision_recall_fscore_support(labels, said)
    wanted = [
        [name, str(counts[n]), *(f"{r[n]:.3f}" for r in rates)] for n, name in enumerate("abcd")
    ]
    found = findings(metric.details)
    assert sorted(found.classes[1:]) == wanted
    surest = logits.softmax(1).amax(1).masked_fill(said == labels, 0).argmax()
    assert found.mistakes[0][0] == str(surest.item())


@pytest.mark.parametrize(("lead", "is_at_chance"), [(0, True), (2, False)])
def test_chance_is_told_from_skill_where_one_class_is_common(lead, is_at_chance):
    labels = (torch.arange(400) % 10 == 0).long()
    logits = torch.randn(400, 2) + torch.tensor([1.0, 0]) + lead * torch.eye(2)[labels]
    assert scored(logits, labels)[0].is_at_chance == is_at_chance


def test_train_and_test_show_the_mistakes_with_names_as_text(cli, plain, capsys):
    Path("data/class0").rename("data/<b>$x$")
    options = {"optim_wrapper.optimizer.lr": 0}
    trained = ensemble_plugins.train(plain[0], data="data", work_dir="run", cfg_options=options)
    assert "no better than chance" in capsys.readouterr().err
    cli("test", plain[0], "run/final.pth", "--data", "data", "--work-dir", "tested")
    for folder in ("run", "tested"):
        page = BeautifulSoup(Path(folder, "report.html").read_text("utf-8"), "html.parser")
        assert page.h1.text == f"accuracy: {trained['accuracy']:.4f}"
        assert page.find("img", alt="Confusion matrix")
        assert "taken for" in page.select_one(".tiles img + figcaption").text
        assert page.find("td", string="<b>$x$")
        assert not page.b


def test_a_users_own_report_is_not_replaced(cli, plain):
    Path("run").mkdir()
    Path("run/report.html").write_text("mine")
    assert "would be lost" in cli.error("train", *plain, "--work-dir", "run")


def test_class_weights_multiply_each_classes_loss():
    model = TimmClassifier("test_resnet", 2, class_weight=[3, 1]).eval()
    images, labels = torch.randn(2, 3, 32, 32), torch.tensor([0, 1])
    each = torch.nn.functional.cross_entropy(model.network(images), labels, reduction="none")
    loss = model(images, {"label": labels}, "loss")["loss"]
    torch.testing.assert_close(loss, (3 * each[0] + each[1]) / 4)
    assert "criterion.weight" not in model.state_dict()
    with pytest.raises(ValueError, match="each of the 2 classes"):
        TimmClassifier("test_resnet", 2, class_weight=[1])


def test_balanced_weights_follow_the_training_images(cli, plain, write_classes):
    write_classes(Path("uneven/train"), classes=2, images=12)
    write_classes(Path("uneven/test"), classes=2, images=2)
    for path in [*Path("uneven/train/class1").iterdir()]:
        if int(path.stem) > 3:
            path.unlink()
    for path in Path("uneven/test").rglob("*.png"):
        path.write_bytes(
            Path(
                "data/class2", f"{int(path.stem) + 2 * int(path.parent.name[-1])}.png"
            ).read_bytes()
        )
    cli(
        "train",
        plain[0],
        "--data",
        "uneven",
        "--work-dir",
        "run",
        "--cfg-options",
        "model.class_weight=balanced",
    )
    stored = json.loads(Path("run/settings.json").read_text())["model"]["class_weight"]
    assert stored == pytest.approx([8 / 12, 8 / 4], abs=1e-3)
