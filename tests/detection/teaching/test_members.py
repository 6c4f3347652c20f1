"""Members of the backbone's channels, which name the true boxes."""

import math

import pytest
import torch
from mmdet.registry import MODELS

from ensemble_plugins.app.engine.compare.arms import arms_of
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.jobs.detection.fine_tuning import set_baseline
from ensemble_plugins.app.jobs.detection.teachers import set_teachers
from ensemble_plugins.detection import TaughtDetector
from ensemble_plugins.detection.teaching.members import box_means
from tests.detection.teaching.test_detector import batch_for, student  # noqa: F401


@pytest.fixture
def three(student):  # noqa: F811
    student.bbox_head.num_classes = 3
    return student


def test_members_add_one_loss_that_reaches_the_backbone(three):
    torch.manual_seed(1)
    stock = MODELS.build(three)
    torch.manual_seed(1)
    detector = TaughtDetector(three, members=4)
    own = {k: v for k, v in detector.state_dict().items() if not k.startswith("members.")}
    torch.testing.assert_close(own, dict(stock.state_dict()))
    batch = [*batch_for(stock)]
    losses = detector.loss(*batch)
    first = losses.pop("loss_members")
    assert first.item() == pytest.approx(0.5 * math.log(3), abs=0.1)
    torch.testing.assert_close(losses, stock.loss(*batch))

    optimizer = torch.optim.Adam(detector.parameters(), 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        (last := detector.loss(*batch)["loss_members"]).backward()
        optimizer.step()
    assert last < 0.8 * first
    assert detector.backbone.conv1.weight.grad.any()


def test_a_batch_without_boxes_gives_each_weight_a_gradient_of_zero(three):
    detector = TaughtDetector(three, members=4)
    images, samples = batch_for(detector)
    for sample in samples:
        sample.gt_instances = sample.gt_instances[:0]
    (loss := detector.loss(images, samples)["loss_members"]).backward()
    assert loss == 0
    assert not any(each.grad.any() for each in detector.members.parameters())


def test_a_box_is_pooled_where_it_lies():
    maps = torch.zeros(2, 1, 4, 8)
    maps[1, 0, 2:, 4:] = 1
    boxes = torch.tensor([[40.0, 20, 60, 30], [0, 0, 16, 8]])
    assert box_means(maps, [boxes[:1], boxes], (32, 64)).tolist() == [[0], [1], [0]]


def test_checkpoints_load_with_and_without_members(three):
    stock, detector = MODELS.build(three), TaughtDetector(three, members=4)
    detector.load_state_dict(stock.state_dict())
    (plain := TaughtDetector(three)).load_state_dict(detector.state_dict())
    torch.testing.assert_close(dict(plain.state_dict()), dict(stock.state_dict()))


@pytest.mark.parametrize("members", [-1, 2.5, "many", 65])
def test_a_bad_count_is_named(three, members):
    with pytest.raises(ValueError, match="members"):
        TaughtDetector(three, members=members)


def test_compare_judges_members_against_the_stock_detector():
    config = load_config("mmdet::atss/atss_r50_fpn_1x_coco.py", ["model.members=8"])
    set_baseline(config)
    arms = arms_of(config)
    for arm in arms.values():
        set_teachers(arm, None)
    assert (arms["ensemble"].model.members, arms["ensemble"].model.teachers) == (8, [])
    assert arms["baseline"].model.type == "ATSS"
