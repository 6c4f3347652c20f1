"""Occluders pasted into a batch, the blocks that they excuse, and templates aligned to boxes."""

from itertools import product

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import nn

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.engine.config.loading import load_config
from ensemble_plugins.app.jobs.detection.export.stock import in_mmdet, stock_config
from ensemble_plugins.app.jobs.detection.job import DetectionJob
from ensemble_plugins.core.grid import margin_loss
from ensemble_plugins.detection import BatchOccluders
from ensemble_plugins.detection.heads.parts import PartTemplates

JOB = DetectionJob()
BOX = [16.0, 16, 64, 64]


def samples_of(*boxes, size=(96, 128)):
    shapes = dict.fromkeys(("img_shape", "pad_shape"), size)
    samples = [DetDataSample(metainfo=shapes) for _ in boxes]
    for sample, own in zip(samples, boxes, strict=True):
        corners, labels = torch.tensor(own).reshape(-1, 4), torch.zeros(len(own), dtype=int)
        sample.gt_instances = InstanceData(bboxes=corners, labels=labels)
    return samples


def detector(*options):
    config = load_config("detection/grid_demo", ["model.type=GridDetector", *options])
    with in_mmdet():
        return MODELS.build(config.model), config


@pytest.mark.parametrize("fill", ["photo", "noise"])
def test_occluders_cover_their_share_of_the_box_and_say_where(fill):
    np.random.seed(0)
    images = torch.stack([torch.zeros(3, 96, 128), torch.ones(3, 96, 128)])
    images[1, :, :48, :48] = 2  # the other image's object
    samples = samples_of([BOX], [[0.0, 0, 48, 48]])
    covered, (sample, _) = BatchOccluders(1, (0.25, 0.25), fill, 0)(images, samples)
    assert not images[0].any()
    assert torch.equal(covered[0].any(0), sample.occluded)
    assert sample.occluded.sum() == sample.occluded[16:64, 16:64].sum()
    assert sample.occluded.sum().item() == pytest.approx(48 * 48 / 4, rel=0.1)
    values = covered[0, :, sample.occluded]
    assert (values == 1).all() if fill == "photo" else 0.9 < values.mean() < 1.1 < values.max() <= 2


def test_a_patch_is_as_likely_on_the_background_as_on_an_object():
    np.random.seed(0)
    samples = samples_of([BOX], [])
    covered, _ = BatchOccluders(1, decoys=1)(
        torch.eye(2)[1].expand(3, 96, 128, 2).movedim(3, 0), samples
    )
    assert covered[0, 0].sum() == 2 * covered[0, 0, 16:64, 16:64].sum() > 0


def test_small_objects_are_left_whole():
    samples = samples_of([[0.0, 0, 31, 90], [64.0, 0, 96, 32]])
    BatchOccluders(1, (1, 1), decoys=0, min_side=32)(torch.rand(1, 3, 96, 128), samples)
    assert samples[0].occluded.sum() == samples[0].occluded[:32, 64:96].sum() == 32 * 32


@pytest.mark.parametrize("boxes", [[], [[0.0, 0, 0.4, 0.4]], [[-20.0, -20, 300, 300]]])
def test_occluders_take_one_image_with_no_box_or_a_box_of_any_size(boxes):
    covered, (sample,) = BatchOccluders(1, (1, 1))(torch.rand(1, 3, 96, 128), samples_of(boxes))
    assert covered.shape == (1, 3, 96, 128)
    assert sample.occluded.all() if boxes and boxes[0][2] > 1 else not sample.occluded.any()


def test_visible_blocks_carry_the_whole_margin():
    scores, signs = torch.tensor([[0.25, 0.5, -9.0], [-9.0, -9.0, -9.0]]), torch.ones(2)
    visible = torch.tensor([[True, True, False], [False, False, False]])
    assert margin_loss(scores, signs, visible=visible).tolist() == [0.25, 0]  # 1/2 - 0.25


@pytest.mark.parametrize("loss", ["hinge", "head"])
def test_the_head_excuses_an_objects_covered_blocks_and_no_background(loss):
    model, _ = detector(f"model.bbox_head.grid.loss={loss}")
    head, features = model.bbox_head, model.extract_feat(torch.randn(1, 3, 96, 128))

    def loss_grid(boxes, covered):
        (sample,) = samples_of(boxes)
        if covered is not None:
            sample.occluded = torch.full((96, 128), covered)
        return head.loss(features, [sample])["loss_grid"].item()

    assert loss_grid([BOX], False) == pytest.approx(loss_grid([BOX], None))
    assert 0 < loss_grid([BOX], True) < loss_grid([BOX], None)
    assert loss_grid([], True) == pytest.approx(loss_grid([], None))


def test_the_parts_loss_equals_a_naive_loop():
    parts = PartTemplates(5, 2, 0, weight=0.7, blocks=3)
    for parameter in (parts.templates, parts.biases, parts.offsets):
        parameter.data.normal_(std=0.1)
    maps, images, samples = (
        torch.randn(1, 5, 96, 128),
        torch.zeros(1, 3, 96, 128),
        samples_of([BOX]),
    )
    samples[0].occluded = torch.zeros(96, 128, dtype=bool)
    samples[0].occluded[16:32, 48:64] = True  # the top right block
    boxes = torch.tensor([[0, *BOX], [0, 64, 16, 112, 64]])
    parts._choose = lambda *_: (boxes, torch.tensor([1, -1]))
    # Constant over each cell, so that a cell's value is plain to see.
    maps = maps[..., ::8, ::8].repeat_interleave(8, 2).repeat_interleave(8, 3)

    def blocks_of(left, label):
        scores, offsets = torch.zeros(3, 3), parts.offsets[label] - parts.offsets[label].mean()
        for y, x in product(range(6), repeat=2):
            cell = parts.cell(maps[0, :, 16 + 8 * y, left + 8 * x])
            scores[y // 2, x // 2] += cell @ parts.templates[label, y, x]
        return scores.flatten() + parts.biases[label] / 9 + offsets

    own, other = blocks_of(16, 1), max((blocks_of(64, label) for label in (0, 1)), key=sum)
    total = (1 - own.sum()).relu() + (1 / 8 - own[torch.arange(9) != 2]).relu().sum()
    total += (1 + other.sum()).relu() + (1 / 9 + other).relu().sum()
    torch.testing.assert_close(parts(None, images, (maps,), samples), 0.7 * total / 2)


def test_background_boxes_lie_in_the_image_and_off_every_object():
    from torchvision.ops import box_iou

    objects = [BOX, [70.0, 30, 100, 80]]
    parts = PartTemplates(5, 1, 0, regions=6)
    boxes, labels = parts._choose(torch.zeros(5, 3, 96, 128), samples_of([], *[objects] * 4))
    assert labels.tolist() == [0] * 6 + [-1] * 6
    assert boxes[:, 0].min() >= 1
    overlaps = box_iou(boxes[:, 1:], torch.tensor(objects)).amax(1)
    assert overlaps[:6].min() == 1
    assert overlaps[6:].max() < 0.2
    assert torch.equal(boxes[:, 1:].clamp(min=0).minimum(torch.tensor([128, 96] * 2)), boxes[:, 1:])


def test_a_masked_block_sees_its_own_part_alone_and_leaves_batch_norm_as_it_was():
    backbone = detector()[0].train().backbone
    norm = next(layer for layer in backbone.modules() if isinstance(layer, nn.BatchNorm2d))
    images = torch.randn(1, 3, 96, 128, requires_grad=True)
    cells = PartTemplates(16, 1, 0)._alone(backbone, images, torch.tensor([[0, *BOX]]))
    (seen,) = torch.autograd.grad(cells[..., :2, 4:].sum(), images)  # the top right block
    rows, columns = seen[0].any(0).nonzero().T
    assert [rows.min(), rows.max(), columns.min(), columns.max()] == [15, 32, 47, 64]
    assert norm.training
    assert norm.num_batches_tracked == 0


@pytest.mark.parametrize(("masked", "boxes"), [(False, [BOX]), (True, [BOX]), (True, [])])
def test_the_parts_train_the_backbone_and_all_their_parameters(masked, boxes):
    model, _ = detector(f"model.parts.masked={masked}")
    with torch.autocast("cpu", torch.bfloat16):
        losses = model.loss(torch.randn(2, 3, 96, 128), samples_of([], boxes))
    losses["loss_parts"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parts.parameters())
    assert model.backbone.conv1.weight.grad.any() if boxes else losses["loss_parts"] == 0


def test_the_export_has_neither_parts_nor_occluders(tmp_path):
    model, config = detector("model.parts.blocks=2")
    config.model.data_preprocessor.batch_augments = [{"type": "BatchOccluders"}]
    meta = {"cfg": config.pretty_text, "dataset_meta": {"classes": ["face"]}}
    trained = Checkpoint(tmp_path, {"meta": meta, "state_dict": model.state_dict()})
    assert JOB.export(trained, tmp_path) == 0
    stock = stock_config(trained)["model"]
    assert stock["type"] == "SingleStageDetector"
    assert "parts" not in stock
    assert stock["data_preprocessor"]["batch_augments"] is None
