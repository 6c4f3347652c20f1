"""The trial that sets how much a teacher counts."""

import pytest
import timm
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.runner.hooks.saving import ResumableHook
from ensemble_plugins.detection.teaching import detector, trial
from ensemble_plugins.detection.teaching.trial import Trial
from ensemble_plugins.teachers.teacher import Teacher


def tried(teacher_sees, student_sees, classes=2, batches=12, crowded=False, size=4):
    """A network that sees has a channel for each class, and one that does not has noise."""
    torch.manual_seed(0)
    held = Trial()
    for _ in range(batches):
        samples, painted = [], torch.zeros(4, classes, 8, 16)
        for row, label in enumerate(torch.randint(classes, (4, 1))):
            left = 0 if crowded else 32 * row
            boxes = InstanceData(bboxes=torch.tensor([[left, 8.0, left + 32, 40]]), labels=label)
            samples.append(DetDataSample(metainfo={"img_shape": (64, 128)}, gt_instances=boxes))
            painted[row, label, 1:5, left // 8 : left // 8 + 4] = 1
        maps = [painted if on else torch.randn_like(painted) for on in (teacher_sees, student_sees)]
        for start in range(0, 4, size):
            rows = slice(start, start + size)
            held.add(*([each[rows]] for each in maps), samples[rows], (64, 128))
    return held


@pytest.mark.parametrize(("classes", "size"), [(1, 4), (1, 1), (3, 4)])
@pytest.mark.parametrize(("teacher", "student", "share"), [(1, 0, 1), (1, 1, 0), (0, 1, 0)])
def test_a_teacher_counts_only_if_it_sees_what_the_student_does_not(
    classes, size, teacher, student, share
):
    held = tried(teacher, student, classes, size=size)
    assert [each == 1 for each in held.accuracies()] == [teacher, student]
    assert held.verdict("teacher") == share


@pytest.mark.parametrize("settings", [{"batches": 1}, {"classes": 1, "crowded": True}])
def test_a_teacher_that_cannot_be_scored_counts_in_full(settings):
    assert tried(False, True, **settings).verdict("teacher") == 1


def test_every_process_takes_the_mean_lead_of_those_that_have_one(monkeypatch):
    monkeypatch.setattr(trial, "all_gather_object", lambda own: [own, [], [0.87, 0.7]])
    assert tried(True, True).verdict("teacher") == pytest.approx(0.5)


def test_the_views_of_one_image_are_not_scored_against_each_other():
    torch.manual_seed(0)
    held, looks = Trial(), torch.randn(40, 64, 2, 2)
    for _ in range(4):
        samples = []
        for number in range(40):
            labels = torch.tensor([number // 20])
            boxes = InstanceData(bboxes=torch.tensor([[0, 0, 16.0, 16]]), labels=labels)
            about = {"img_shape": (16, 16), "img_path": f"{number}.jpg"}
            samples.append(DetDataSample(metainfo=about, gt_instances=boxes))
        held.add([looks], [looks], samples, (16, 16))
    assert max(held.accuracies()) < 0.75


@pytest.fixture
def train(cli, monkeypatch):
    """Train the demo for 20 steps, and return its weights without the teacher's layers."""
    maps = detector.PatchMaps(timm.create_model("test_vit"), None)
    monkeypatch.setattr(detector, "load_maps", lambda _: Teacher(maps, {}, name="vit"))
    options = "train_cfg.max_epochs=2", "checkpoint_seconds=0", "train_dataloader.batch_size=2"
    options += "train_dataloader.dataset.indices=20", "test_dataloader.dataset.indices=4"

    def run(folder, *flags, call=cli, taught=True):
        teacher = ("teachers=test_vit", "model.trial_steps=2") if taught else ()
        more = "--device", "cpu", "--work-dir", folder, *flags
        return call("train", "detection/grid_demo", *more, "--cfg-options", *options, *teacher)

    return run


def weights(folder):
    own = Checkpoint.read(f"{folder}/final.pth").state_dict
    return {key: value for key, value in own.items() if not key.startswith("projections.")}


def test_a_teacher_without_a_lead_leaves_the_stock_run_even_through_a_resume(
    train, cli, monkeypatch
):
    said = []
    monkeypatch.setattr(trial, "say", said.append)
    scores = iter([[0.9, 0.9], [0.9, 0.5]])
    monkeypatch.setattr(Trial, "accuracies", lambda _: next(scores))

    def stop(hook, runner, **_):
        if runner.epoch == 1:
            raise KeyboardInterrupt

    train("stock", taught=False)
    with monkeypatch.context() as patch:
        patch.setattr(ResumableHook, "before_train_iter", stop)
        assert "interrupted" in train("level", call=cli.error)
    train("level", "--resume")
    torch.testing.assert_close(weights("level"), weights("stock"), atol=0, rtol=0)
    train("ahead")
    assert [line.split(", ")[-1] for line in said] == ["too small a lead to teach", "weight 1.00"]
    key = "backbone.conv1.weight"
    assert not torch.allclose(weights("ahead")[key], weights("stock")[key])
