"""Teachers in a user's own loop."""

import copy
import math

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.loss import SoftTargetCrossEntropy
from torch import nn

from ensemble_plugins import Teachers
from ensemble_plugins.classification import EnsembleTask, Mixup, fold, member_outputs, wrap


@pytest.fixture
def images():
    return torch.randn(8, 3, 32, 32)


@pytest.fixture
def teacher():
    return timm.create_model("test_convnext")


def student(**settings):
    return timm.create_model("ensemble_test_resnet", num_classes=4, members=4, **settings)


def test_each_teacher_gets_its_own_normalisation_and_size(images):
    vit = timm.create_model("test_vit", img_size=48, pretrained_cfg_overlay={"mean": (0.1,) * 3})
    teachers = Teachers([vit, nn.Flatten()], {"mean": (0.3,) * 3, "std": (0.2,) * 3})
    pixels = F.interpolate(0.2 * images + 0.3, 48, mode="bicubic", antialias=True)
    maps = vit.eval().forward_features((pixels - 0.1) / vit.pretrained_cfg["std"][0])
    expected = [vit.forward_head(maps, pre_logits=True), images.flatten(1)]
    torch.testing.assert_close(teachers(images), expected, atol=1e-4, rtol=1e-4)
    assert teachers.widths[0] == vit.num_features
    assert all(parameter.requires_grad for parameter in vit.parameters())


def test_a_name_that_is_no_teacher_is_refused():
    with pytest.raises(ValueError, match="not a file, an export or a pretrained timm model"):
        Teachers("runs/finl.pth")


def test_teachers_are_in_no_state_dict_copy_or_optimiser_and_fold_drops_them(teacher, images):
    model, stock = student(teachers=[teacher]), timm.create_model("test_resnet", num_classes=4)
    extra = model.state_dict().keys() - stock.state_dict().keys()
    assert extra == {"ensemble.projections.0.weight", "ensemble.projections.0.bias"}
    assert len([*model.parameters()]) == len([*stock.parameters()]) + 2
    assert copy.deepcopy(model).ensemble.teachers is model.ensemble.teachers
    stock.load_state_dict(fold(model).state_dict())
    torch.testing.assert_close(stock.eval()(images), model.eval()(images))


def test_the_student_learns_its_teachers_vectors_without_labels(teacher, images):
    task = EnsembleTask(model := student(teachers=[teacher]))
    optimiser, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(8):
        optimiser.zero_grad()
        (result := task(images, torch.full((8,), -1)))["loss"].backward()
        optimiser.step()
        losses.append(result["teachers"].item())
    assert losses[-1] < losses[0] / 2
    assert all(parameter.grad is not None for parameter in model.parameters())  # as DDP needs


def test_unlabelled_images_add_nothing_to_the_label_loss(teacher, images):
    task, labels = EnsembleTask(student(teachers=[teacher]).eval()), torch.arange(8) % 4
    some = task(images, labels.masked_fill(torch.arange(8) > 4, -1))
    torch.testing.assert_close(some["members"], task(images[:5], labels[:5])["members"])
    assert len(some["output"]) == 8


def test_vectors_of_your_own_give_the_same_loss(teacher, images):
    live, labels = student(teachers=[teacher]), torch.arange(8) % 4
    cached = student(teacher_widths=live.ensemble.teachers.widths)
    cached.load_state_dict(live.state_dict())
    given = EnsembleTask(cached)(images, labels, teacher_vectors=live.ensemble.teachers(images))
    torch.testing.assert_close(given["loss"], EnsembleTask(live)(images, labels)["loss"])
    with pytest.raises(ValueError, match="pass teacher_vectors"):
        EnsembleTask(cached)(images, labels)


def test_a_new_mobilenet_starts_near_chance_and_a_trained_one_is_unchanged(images):
    new, labels = timm.create_model("mobilenetv3_small_050", num_classes=4), torch.arange(8) % 4
    trained = copy.deepcopy(new)
    trained.classifier.bias.data += 0.01
    before = trained.classifier.weight.clone()
    assert EnsembleTask(wrap(new))(images, labels)["members"] < 1.3 * math.log(4)
    assert wrap(trained).classifier.weight.equal(before)


def test_a_row_of_minus_ones_is_no_target_of_binary_cross_entropy(teacher, images):
    task = EnsembleTask(student(teachers=[teacher]).eval(), nn.BCEWithLogitsLoss())
    targets = torch.cat([torch.eye(4), -torch.ones(4, 4)])
    known = member_outputs(task.trainable_module, images).members[:, :4]
    expected = F.binary_cross_entropy_with_logits(known, torch.eye(4).expand_as(known))
    torch.testing.assert_close(task(images, targets)["members"], expected)


def test_the_teachers_loss_fades_to_nothing_and_resumes_where_it_was(teacher, images):
    model, labels = student(teachers=[teacher], teacher_steps=2), torch.arange(8) % 4
    task = EnsembleTask(model)
    first, state = task(images, labels), task.get_checkpoint_state()
    (resumed := EnsembleTask(model)).load_checkpoint_state(state["state_dict"], state["task_state"])
    second = resumed(images, labels)
    model.ensemble.teachers.forward = None
    third = resumed(images, labels)
    added = [step["loss"] - third["loss"] for step in (first, second)]
    torch.testing.assert_close(added, [8 * first["teachers"], 4 * first["teachers"]])


@pytest.mark.parametrize("settings", [{}, {"branch_after": "layer2"}, {"supervised_layers": "bn1"}])
def test_a_grey_student_shows_its_teacher_the_same_picture_in_colour(teacher, images, settings):
    model, grey = student(in_chans=1, teachers=[teacher], **settings), images[:, :1]
    ours, theirs = (
        [torch.tensor(each.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std")]
        for each in (model, teacher)
    )
    colour = (grey * ours[1].mean() + ours[0].mean() - theirs[0]) / theirs[1]
    expected = teacher.eval().forward_head(teacher.forward_features(colour), pre_logits=True)
    torch.testing.assert_close(model.ensemble.teachers(grey), [expected], atol=1e-5, rtol=1e-4)
    assert EnsembleTask(model)(grey, torch.arange(8) % 4)["teachers"] > 0


def test_a_grey_teacher_sees_the_brightness_of_colour_images(images):
    stem = nn.Conv2d(1, 2, 3)
    teachers = Teachers(nn.Sequential(stem, nn.AdaptiveAvgPool2d(1)))
    grey = 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
    torch.testing.assert_close(teachers(images), [stem(grey).mean((2, 3))])
    assert teachers.widths == [2]
    with pytest.raises(ValueError, match="takes 1 channels, and the images have 4"):
        teachers(torch.randn(2, 4, 8, 8))


def test_a_teacher_of_buffers_alone_follows_the_images(images):
    norm = nn.BatchNorm2d(3, affine=False)
    teachers = Teachers(norm)
    assert teachers(images.double())[0].dtype == torch.float64
    teachers(images.to("meta"))
    assert teachers.teachers[0].network.running_var.is_meta


@pytest.mark.parametrize("labelled", [0, 1, 5, 8])
@pytest.mark.parametrize("mode", ["batch", "elem"])
def test_mixup_mixes_only_the_labelled_images(teacher, labelled, mode):
    labels = (torch.arange(8) % 4).masked_fill(torch.arange(8) >= labelled, -1)
    images = labels.float().view(8, 1, 1, 1).repeat(1, 3, 32, 32)  # each shows its label
    mixed, targets = Mixup(8.0, mode=mode, label_smoothing=0, num_classes=4)(images, labels)
    torch.testing.assert_close(mixed[:labelled, 0, 0, 0], targets[:labelled] @ torch.arange(4.0))
    assert (targets[:labelled].amax(1) < 1).any() == (labelled > 1)
    assert (targets[labelled:] == -1).all()
    assert (mixed[labelled:] == -1).all()
    task = EnsembleTask(student(teachers=[teacher]), SoftTargetCrossEntropy())
    assert (task(mixed, targets)["members"] > 0) == (labelled > 0)
