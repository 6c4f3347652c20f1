"""``TaughtDetector`` beside its stock student."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.testing import demo_mm_inputs
from mmdet.utils import register_all_modules
from mmengine import MessageHub

from ensemble_plugins.app.engine.config.editing import baseline_of
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.jobs.detection.teachers import set_teachers
from ensemble_plugins.detection import TaughtDetector
from ensemble_plugins.detection.teaching.maps import NeckMaps, PatchMaps, load_maps

CAFFE = {"mean": [103.5, 116.3, 123.7], "std": [1, 2, 3], "bgr_to_rgb": False}


@pytest.fixture
def student():
    register_all_modules()
    model = baseline_of(load_config("detection/grid_demo")).model
    model.data_preprocessor.batch_augments = None
    return model


def batch_for(detector, height=64, width=96):
    data = demo_mm_inputs(2, [[3, height, width]] * 2, num_items=[1, 2])
    for sample in data["data_samples"]:
        sample.gt_instances.labels.zero_()
        sample.set_metainfo({"img_shape": (height, width)})
    return detector.data_preprocessor(data, True).values()


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_teaching_adds_one_loss_to_the_stock_detector(student, name):
    teacher = timm.create_model(name)
    torch.manual_seed(1)
    stock = MODELS.build(student)
    torch.manual_seed(1)
    taught = TaughtDetector(student, [teacher])
    own = {k: v for k, v in taught.state_dict().items() if not k.startswith("projections.")}
    torch.testing.assert_close(own, dict(stock.state_dict()))
    batch = [*batch_for(stock)]
    losses = taught.loss(*batch)
    first = losses.pop("loss_teachers")
    torch.testing.assert_close(losses, stock.loss(*batch))

    optimizer = torch.optim.Adam(taught.parameters(), 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        (last := taught.loss(*batch)["loss_teachers"]).backward()
        optimizer.step()
    assert last < 0.9 * first
    assert taught.backbone.conv1.weight.grad.any()
    assert all(each.grad.any() for each in taught.projections.parameters())


def test_weights_load_with_and_without_teachers_and_a_copy_is_its_own(student):
    stock, taught = MODELS.build(student), TaughtDetector(student, [timm.create_model("test_vit")])
    taught.load_state_dict(stock.state_dict())
    TaughtDetector(student, []).load_state_dict(taught.state_dict())
    average = copy.deepcopy(taught)
    assert average.student.backbone is average.backbone is not taught.backbone
    assert average.teachers is taught.teachers
    images = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(average.eval()(images), stock.eval()(images))


@pytest.mark.parametrize("changes", [{}, CAFFE, {"mean": None, "std": None, "bgr_to_rgb": False}])
def test_a_teacher_sees_rgb_in_its_own_normalisation(student, changes):
    student.data_preprocessor.update(changes)
    taught, seen = TaughtDetector(student, [timm.create_model("test_resnet")]), []
    taught.teachers.teachers[0].network.register_forward_pre_hook(lambda _, x: seen.extend(x))
    data = demo_mm_inputs(1, [[3, 64, 64]], num_items=[0])
    expected = (data["inputs"][0].flip(0) / 255 - 0.5) / 0.5
    taught.loss(*taught.data_preprocessor(data, True).values())
    torch.testing.assert_close(seen[0][0], expected, atol=1e-4, rtol=0)


def test_an_unlabelled_image_trains_the_backbone_and_is_no_background(student):
    taught = TaughtDetector(student, [timm.create_model("test_vit")])
    images, samples = batch_for(taught)
    without = taught.loss(images, samples)
    samples[0].unlabelled = torch.randint(256, (3, 40, 50), dtype=torch.uint8)
    losses = taught.loss(images, samples)
    assert losses.pop("loss_teachers") != without.pop("loss_teachers")
    torch.testing.assert_close(losses, without)


def test_patch_maps_are_those_of_timms_dynamic_size():
    fixed, dynamic = (timm.create_model("test_vit", dynamic_img_size=on) for on in (False, True))
    dynamic.load_state_dict(fixed.state_dict())
    images = torch.randn(1, 3, 32, 80)
    expected = dynamic.forward_features(images)[:, 1:].unflatten(1, (2, 5)).permute(0, 3, 1, 2)
    torch.testing.assert_close(PatchMaps(fixed, (160, 160))(images), [expected])


def test_the_neck_loss_is_the_error_of_standardised_maps_without_the_padding():
    ours, theirs = torch.randn(2, 2, 5, 4, 6)
    shown = torch.ones(2, 1, 32, 48)
    shown[..., 32:] = 0
    scores = (F.batch_norm(each[..., :4], None, None, training=True) for each in (ours, theirs))
    boxes = [torch.tensor([[0, 0, 9, 9]])] * 2
    loss = NeckMaps(None).loss([ours], [torch.zeros(2, 5, 2, 3), theirs], shown, boxes)
    torch.testing.assert_close(loss, NeckMaps.weight * F.mse_loss(*scores) / 2, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("boxes", "wrong_share"),
    [
        ([], 1 / 8),
        ([[32, 0, 48, 16]], (1 / 8 + 1) / 2),
        ([[32, 0, 48, 16]] * 2 + [[0, 16, 16, 32]], (1 / 8 + 1 / 2) / 2),
        ([[40, 0, 64, 16]], (1 / 8 + 1 / 3) / 2),
        ([[0, 16, 16, 32]], 1 / 8 / 2),
    ],
)
def test_the_boxes_count_as_much_as_the_whole_image(boxes, wrong_share):
    theirs = torch.randn(1, 5, 2, 4)
    ours = theirs - theirs.mean((2, 3), keepdim=True)
    ours[..., 0, 2] *= -1
    teacher, boxes = PatchMaps(timm.create_model("test_resnet"), None), torch.tensor(boxes)
    loss = teacher.loss([ours], [theirs], torch.ones(1, 1, 32, 64), [boxes.view(-1, 4)])
    assert loss.item() == pytest.approx(teacher.weight * 2 * wrong_share, abs=1e-5)


@pytest.fixture
def hub(monkeypatch):
    hub = MessageHub("progress")
    monkeypatch.setattr(MessageHub, "get_current_instance", lambda: hub)
    return hub


@pytest.mark.parametrize(
    ("fade", "stage", "step", "strength"),
    [(0.8, "train", 2, 0.75), (0.8, "train", 8, 0), (None, "train", 8, 1), (0.8, None, 9, 1)],
)
def test_a_backbone_teachers_loss_fades_while_a_runner_trains(
    student, hub, fade, stage, step, strength
):
    taught = TaughtDetector(student, [timm.create_model("test_vit")], fade=fade)
    batch = [*batch_for(taught)]
    whole = taught.loss(*batch)["loss_teachers"]
    hub.update_info_dict({"loop_stage": stage, "iter": step, "max_iters": 10})
    (faded := taught.loss(*batch)["loss_teachers"]).backward()
    torch.testing.assert_close(faded, strength * whole)
    assert all(each.grad is not None for each in taught.projections.parameters())


def test_a_trained_detector_teaches_to_the_end(student, demo_run, hub):
    taught = TaughtDetector(student, [str(demo_run("detection") / "final.pth")])
    batch = [*batch_for(taught)]
    whole = taught.loss(*batch)["loss_teachers"]
    hub.update_info_dict({"loop_stage": "train", "iter": 9, "max_iters": 10})
    assert taught.loss(*batch)["loss_teachers"] == whole > 0


def test_the_key_teaching_sets_the_fade_and_no_setting_is_ignored():
    config = load_config("detection/taught_atss")
    config.teaching = {"fade": None}
    set_teachers(config, None)
    assert config.model.fade is None
    config.teaching = {"weight": 2}
    with pytest.raises(ValueError, match=r"teaching\.weight: set model\.teacher_weight"):
        set_teachers(config, None)


@pytest.mark.parametrize(
    ("name", "small"),
    [
        ("eva02_tiny_patch14_224", {"depth": 1}),
        ("swin_tiny_patch4_window7_224", {"depths": (2, 1, 1, 1), "embed_dim": 24}),
        ("hiera_tiny_224", {"stages": (1, 1, 1, 1), "embed_dim": 16}),
    ],
)
def test_a_transformer_with_a_fixed_layout_gives_its_map(name, small):
    network = timm.create_model(name, **small).eval()
    (ours,) = load_maps(network).network(images := torch.rand(1, 3, 64, 96))
    whole = F.interpolate(images, (224, 224), mode="bilinear")
    options = {"norm": "hiera" not in name, "intermediates_only": True}
    torch.testing.assert_close([ours], network.forward_intermediates(whole, indices=1, **options))
