"""The recipe's components on a user's own data sets and loaders."""

import pytest
import timm
import torch
from timm.loss import LabelSmoothingCrossEntropy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ensemble_plugins import Indexed, Teachers, find_learning_rate
from ensemble_plugins.classification import EnsembleTask, calibrate, fold, linear_probe, wrap
from ensemble_plugins.retrieval import TeacherLoss


class Row(nn.Module):
    """The first row of pixels tells the class, and any other is noise."""

    seen = 0

    def __init__(self, row):
        super().__init__()
        self.register_buffer("row", torch.tensor(row))

    def forward(self, images):
        Row.seen += len(images)
        return images[:, 0, self.row]


def marked(count):
    images, labels = torch.randn(count, 3, 32, 32), torch.arange(count) % 4
    images[:, 0, 0] = 3 * torch.eye(32)[labels]
    return TensorDataset(images, labels)


def as_dicts(data):
    return [{"pixel_values": image, "label": int(label), "name": "a"} for image, label in data]


def student():
    return timm.create_model("test_resnet", num_classes=4)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_: tmp_path)


@pytest.mark.parametrize(
    "form", [lambda d: d, as_dicts, lambda d: DataLoader(as_dicts(d), 5, True)]
)
def test_fitted_teachers_label_the_unlabelled_images_and_run_only_once(form):
    train, extra, Row.seen = marked(48), marked(8), 0
    teachers = Teachers([Row(0), Row(9)]).fit(
        form(train), student=student(), unlabelled=form(extra)
    )
    assert teachers.weights[0] > 0.95
    Teachers([Row(0), Row(9)]).fit(train, student=student(), unlabelled=extra.tensors[0])
    images, labels, ids = next(iter(DataLoader(Indexed(as_dicts(train), extra), 56)))
    vectors, rows = teachers.targets(images, labels, ids)
    assert labels[48:].tolist() == [-1] * 8
    assert rows.argmax(1).equal(torch.arange(56) % 4)
    assert Row.seen == 2 * 56
    torch.testing.assert_close(teachers(images), vectors, atol=5e-3, rtol=0)
    with pytest.raises(ValueError, match="fitted on 56 images"):
        teachers(images, ids + 1)


def test_the_task_learns_the_committees_labels_under_timms_own_criterion():
    train, extra = marked(48), marked(16)
    teachers = Teachers(Row(0)).fit(train, student=student(), unlabelled=extra)
    model, data = wrap(student(), teachers=teachers).eval(), Indexed(train, extra)
    linear_probe(model, data)
    images, labels, ids = next(iter(DataLoader(data, 64)))
    guessed = EnsembleTask(model, LabelSmoothingCrossEntropy())(images, labels, ids)
    known = EnsembleTask(model, LabelSmoothingCrossEntropy())(images, torch.arange(64) % 4, ids)
    assert guessed["members"].item() == pytest.approx(known["members"].item(), rel=0.03)
    assert fold(model).state_dict().keys() == student().state_dict().keys()


def test_teachers_that_lose_to_the_student_add_nothing():
    train = marked(48)
    teachers = Teachers(Row(9)).fit(train, student=Row(0), val=marked(40))
    assert (teachers.weights, teachers.widths) == ([0], [])
    model = wrap(student(), teachers=teachers).eval()
    images, labels, ids = next(iter(DataLoader(Indexed(train, marked(8)), 56)))
    assert not [*model.ensemble.parameters()]
    task = EnsembleTask(model)
    torch.testing.assert_close(task(images, labels, ids)["loss"], task(*train.tensors)["loss"])
    assert TeacherLoss(3, teachers.widths)(images.mean((2, 3)), ref_emb=teachers(images, ids)) == 0


def test_a_classifier_of_these_classes_is_not_judged_on_the_training_images():
    alone = Teachers(student()).fit(marked(48), student=student())
    validated = Teachers(student()).fit(marked(48), student=student(), val=marked(40))
    assert alone.accuracies[0] is None
    assert validated.accuracies[0] is not None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "at least one image"),
        (torch.randn(4, 3, 32, 32), "a label for each image"),
        ([{"picture": 1}], "under one of the keys"),
        (Indexed(marked(4), marked(4)), "below 0"),
    ],
)
def test_data_that_cannot_be_fitted_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        Teachers(Row(0)).fit(data)


def test_the_range_test_takes_any_form_of_data_and_leaves_no_trace():
    model, data = student(), marked(48)
    before, stream = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    rate = find_learning_rate(model, as_batches := [data.tensors])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.get_rng_state().equal(stream)
    assert find_learning_rate(wrap(model), DataLoader(as_dicts(data), 7)) == rate
    assert find_learning_rate(model, as_batches, most=rate / 2) == pytest.approx(rate / 2, rel=0.1)


def test_calibration_undoes_a_known_temperature_in_place():
    model, inputs = nn.Sequential(nn.Linear(8, 4)), 4 * torch.randn(4000, 8)
    truth = model(inputs).detach()
    labels = torch.multinomial(truth.softmax(1), 1)[:, 0]
    calibrate(model, [(inputs, labels)], temperature=0.25)
    assert calibrate(model, TensorDataset(inputs, labels)) == pytest.approx(4, rel=0.08)
    torch.testing.assert_close(model(inputs), truth, rtol=0.08, atol=1e-4)
    assert model.training


def test_loaders_that_share_a_data_set_are_refused():
    data = marked(16)
    for part in (range(8), torch.utils.data.SubsetRandomSampler(torch.arange(8))):
        with pytest.raises(ValueError, match="use a Subset"):
            Teachers(Row(0)).fit(DataLoader(data, sampler=part))
    with pytest.raises(ValueError, match="val is the training data set"):
        Teachers(Row(0)).fit(data, val=DataLoader(data))


def test_a_list_of_pairs_is_a_data_set():
    data, model = marked(40), student().eval()
    assert find_learning_rate(model, [(x, int(y)) for x, y in data]) == find_learning_rate(
        model, data
    )
