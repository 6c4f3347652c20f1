import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.task import TrainingTask

from ensemble_plugins import distil
from ensemble_plugins.app.jobs.classification.model import TimmClassifier


def create(name="test_resnet", classes=5, **options):
    return timm.create_model(name, num_classes=classes, **options)


def test_the_loss_is_the_divergence_from_the_teachers_mean():
    student, teachers = create().eval(), [create(), create(act_layer="gelu")]
    before = copy.deepcopy([teacher.state_dict() for teacher in teachers])
    task = distil(
        student, teachers=teachers, criterion=F.cross_entropy, temperature=2, label_weight=0.25
    )
    images, labels = torch.randn(4, 3, 32, 32), torch.arange(4)
    result = task(images, labels)
    assert isinstance(task, TrainingTask)
    assert all(teacher.training for teacher in teachers)

    mean = sum(teacher.eval()(images) for teacher in teachers) / 2
    logits = student(images)
    taught = 4 * F.kl_div((logits / 2).log_softmax(1), (mean / 2).softmax(1), reduction="batchmean")
    torch.testing.assert_close(
        result["loss"], 0.75 * taught + 0.25 * F.cross_entropy(logits, labels)
    )
    torch.testing.assert_close(task(images)["loss"], taught)
    task.train()(images, labels)["loss"].backward()
    assert student.fc.weight.grad.any()
    torch.testing.assert_close(
        [each.network.state_dict() for each in task.distillation.teachers.teachers], before
    )


def test_a_teacher_sees_the_image_in_its_own_size_and_normalisation():
    overlay = {"mean": (0.1, 0.2, 0.3), "std": (0.2, 0.2, 0.4)}
    student, teacher = create(), create("test_vit", pretrained_cfg_overlay=overlay, img_size=48)
    task, seen = distil(student, [teacher]), []
    task.distillation.teachers.teachers[0].network.register_forward_pre_hook(
        lambda _, args: seen.append(args[0])
    )
    task(torch.zeros(2, 3, 32, 32))  # the student's mean colour, 0.5
    expected = torch.tensor([2.0, 1.5, 0.5])[:, None, None].expand(2, 3, 48, 48)
    torch.testing.assert_close(seen[0], expected)


def test_a_teacher_of_other_classes_is_refused():
    with pytest.raises(ValueError, match="6 classes and the student 5"):
        distil(create(), [create(classes=6)])(torch.randn(2, 3, 32, 32))


@pytest.mark.parametrize("batch", [1, 5, 6])
def test_mixup_mixes_images_and_labels_alike_in_a_batch_of_any_size(batch):
    model, seen = TimmClassifier("test_resnet", 6, mixup=1.0).eval(), {}
    model.network.register_forward_pre_hook(lambda _, args: seen.update(images=args[0]))
    model.criterion.register_forward_pre_hook(lambda _, args: seen.update(targets=args[1]))
    labels = torch.arange(batch)
    images = labels.float().view(-1, 1, 1, 1).repeat(1, 3, 32, 32)
    model(images, {"label": labels, "index": labels}, "loss")
    torch.testing.assert_close(seen["images"][:, 0, 0, 0], seen["targets"] @ torch.arange(6.0))
    assert batch == 1 or seen["targets"][0].max() < 1
