import copy
from itertools import product

import pytest
import torch
from mmengine import Config
from mmengine.structures import InstanceData

from ensemble_plugins.app.engine.checkpoints.checkpoint import Checkpoint
from ensemble_plugins.app.jobs.detection.job import DetectionJob
from ensemble_plugins.detection.heads import STOCK_HEADS

JOB = DetectionJob()
BASES = {
    "GridRetinaHead": "retinanet/retinanet_r50_fpn_1x_coco.py",
    "GridFCOSHead": "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py",
    "GridGFLHead": "gfl/gfl_r50_fpn_1x_coco.py",
    "GridATSSHead": "atss/atss_r50_fpn_1x_coco.py",
    "GridRTMDetHead": "rtmdet/rtmdet_tiny_8xb32-300e_coco.py",
}
BOXES = torch.tensor([[8.0, 8, 48, 56], [40, 30, 120, 110]])
pytestmark = pytest.mark.parametrize("kind", BASES)


def settings(kind, *, stock=False, **options):
    """Return mmdet's own model config, its head narrowed, with only the head's type changed."""
    from mmdet.utils import register_all_modules
    from mmengine.hub import get_config

    register_all_modules()
    model = get_config(f"mmdet::{BASES[kind]}").model
    head = {**model.bbox_head, "type": STOCK_HEADS[kind] if stock else kind, **options}
    head |= {"num_classes": 3, "in_channels": 32, "feat_channels": 32, "stacked_convs": 2}
    if kind == "GridRTMDetHead":
        head["norm_cfg"] = {"type": "BN"}
    return {**model, "bbox_head": head, "test_cfg": {**model.test_cfg, "score_thr": 0}}


def build(kind, **options):
    from mmdet.registry import MODELS

    model = settings(kind, **options)
    head = model["bbox_head"] | {key: model.get(key) for key in ("train_cfg", "test_cfg")}
    built = MODELS.build(Config({"head": head}).head)
    built.init_weights()
    return built


def batch(head, boxes=BOXES):
    from mmdet.structures import DetDataSample

    shapes = dict.fromkeys(("img_shape", "pad_shape", "ori_shape"), (128, 128))
    samples = [DetDataSample(metainfo={**shapes, "scale_factor": (1, 1)}) for _ in range(2)]
    for sample, own in zip(samples, (boxes[:0], boxes), strict=True):
        sample.gt_instances = InstanceData(bboxes=own, labels=torch.arange(len(own)) + 1)
    sides = [128 // stride for stride, _ in head.prior_generator.strides]
    return [torch.randn(2, 32, side, side) for side in sides], samples


def total(losses):
    return sum(sum(value) if isinstance(value, list) else value for value in losses.values())


@pytest.mark.parametrize(
    "grid",
    [
        {},
        {"loss": "logistic", "block_size": 1},
        {"loss": "head", "template_size": 5, "deep_supervision": True},
    ],
)
def test_grid_loss_trains_the_tower_and_every_parameter(kind, grid):
    head = build(kind, grid=grid)
    losses = head.loss(*batch(head))
    tower = next(head.cls_convs.parameters())
    assert torch.autograd.grad(losses["loss_grid"], tower, retain_graph=True)[0].any()
    total(losses).backward()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


def test_images_with_no_boxes_give_the_same_keys_and_a_finite_loss(kind):
    head = build(kind)
    losses = head.loss(*batch(head, BOXES[:0]))
    assert losses.keys() == head.loss(*batch(head)).keys()
    total(losses).backward()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())


def test_a_stock_checkpoint_loads_and_gives_the_stock_losses_and_detections(kind):
    stock, head = build(kind, stock=True), build(kind)
    head.load_state_dict(stock.state_dict())
    features, samples = batch(head)
    expected, actual = (h.loss(features, copy.deepcopy(samples)) for h in (stock, head))
    torch.testing.assert_close({key: actual[key] for key in expected}, expected)
    expected, actual = (h.eval().predict(features, samples)[1] for h in (stock, head))
    assert len(expected) > 0
    assert torch.equal(actual.bboxes, expected.bboxes)


def test_a_trained_detector_exports_to_the_stock_head_with_the_same_detections(kind, tmp_path):
    from mmdet.apis import init_detector
    from mmdet.registry import MODELS

    model = settings(kind, grid={"deep_supervision": True})
    head = model["bbox_head"]
    levels = len(head.get("anchor_generator", head)["strides"])
    model["backbone"] = {"type": "ResNet", "depth": 18, "base_channels": 4, "stem_channels": 4}
    model["neck"] = {"type": "FPN", "in_channels": [4, 8, 16, 32], "out_channels": 32}
    model["neck"] |= {"start_level": 1, "num_outs": levels}
    pipeline = [{"type": "LoadImageFromFile"}, {"type": "PackDetInputs"}]
    config = Config({"model": model, "test_dataloader": {"dataset": {"pipeline": pipeline}}})
    detector = MODELS.build(config.model)
    images, (_, samples) = torch.randn(2, 3, 128, 128), batch(detector.bbox_head)
    total(detector.loss(images, samples)).backward()
    torch.optim.Adam(detector.parameters()).step()

    meta = {"cfg": config.pretty_text, "dataset_meta": {"classes": list("abc")}}
    JOB.export(Checkpoint(tmp_path, {"meta": meta, "state_dict": detector.state_dict()}), tmp_path)
    stock = init_detector(tmp_path / "config.py", str(tmp_path / "model.pth"), device="cpu")
    assert type(stock.bbox_head).__name__ == STOCK_HEADS[kind]
    expected, actual = (
        each.eval().predict(images, samples)[1].pred_instances.to_dict()
        for each in (detector, stock)
    )
    assert len(expected["scores"]) > 0
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_the_blocks_of_each_sample_sum_to_the_heads_own_score(kind):
    head = build(kind, **({"pred_kernel_size": 3} if kind == "GridRTMDetHead" else {}))
    head.grid.offsets.data.normal_()
    with head.grid.watch(*head._branches(), head.loss_cls) as step:
        head.loss(*batch(head))
    samples = head.grid._choose(step, 3)
    levels = zip(step.classifiers, step.layers[0], samples.priors, strict=True)
    rows = [
        layer(maps).permute(0, 2, 3, 1).reshape(-1, 3)[priors] for layer, maps, priors in levels
    ]
    scores = torch.cat(rows).gather(1, samples.classes[:, None])[:, 0]
    torch.testing.assert_close(head.grid._block_scores(step, 0, samples).sum(1), scores)
    assert set(samples.classes[samples.is_object].tolist()) == {1, 2}


def test_autocast_stays_close_to_float32(kind):
    head = build(kind)
    features, samples = batch(head)
    expected = head.loss(features, samples)["loss_grid"]
    with torch.autocast("cpu", torch.bfloat16):
        actual = head.loss(features, samples)["loss_grid"]
    torch.testing.assert_close(actual, expected, rtol=0.1, atol=0)


def test_bad_options_are_refused(kind):
    with pytest.raises(ValueError, match="template_size must be odd"):
        build(kind, grid={"template_size": 4})
    with pytest.raises(TypeError, match="wieght"):
        build(kind, grid={"wieght": 1})


def test_the_same_batch_gives_the_same_gradients_on_several_threads(kind, two_threads):
    head = build(kind, grid={"deep_supervision": True, "negatives": 50})
    features, samples = batch(head)

    def gradients():
        head.zero_grad()
        total(head.loss(features, samples)).backward()
        return torch.cat([parameter.grad.flatten() for parameter in head.parameters()])

    first = gradients()
    assert all(torch.equal(first, gradients()) for _ in range(5))


def naive_loss_grid(head, features, samples, weight, block, negatives):
    """Follow the definition, one prior and one block at a time, from the stock head's own calls."""
    inputs, calls = [], []
    classifiers = getattr(head, head.classifier_name)
    for layer in classifiers if isinstance(classifiers, torch.nn.ModuleList) else [classifiers]:
        layer.register_forward_hook(lambda *call: inputs.append((call[0], call[1][0], call[2])))
    head.loss_cls.register_forward_pre_hook(lambda _, given: calls.append(given))
    actual = head.loss(features, samples)["loss_grid"]
    labels = torch.cat([c[1][0] if isinstance(c[1], tuple) else c[1] for c in calls]).tolist()
    usable = torch.cat([c[2] if len(c) > 2 else torch.ones(len(c[0])) for c in calls]).tolist()
    priors = [
        (layer, maps[n], y, x, 3 * anchor, out[n, 3 * anchor : 3 * anchor + 3, y, x])
        for layer, maps, out in inputs
        for n, y, x, anchor in product(*map(range, (2, *out.shape[2:], out.shape[1] // 3)))
    ]
    chosen, background = [], []
    for prior, label, counts in zip(priors, labels, usable, strict=True):
        if label < 3:
            chosen.append((prior, label, 1))
        elif counts:
            background.append((prior, prior[-1].argmax().item(), -1))
    objects = len(chosen)
    background.sort(key=lambda each: -each[0][-1].max().item())
    corners, total = list(product(range(0, 3, block), repeat=2)), 0
    for (layer, maps, y, x, first, _), label, sign in (
        chosen + background[: max(16, negatives * objects)]
    ):
        row, window = (
            first + label,
            torch.nn.functional.pad(maps, (1,) * 4)[:, y : y + 3, x : x + 3],
        )
        offsets = head.grid.offsets[0, row]
        for (top, left), offset in zip(corners, offsets - offsets.mean(), strict=True):
            cells = (window * layer.weight[row])[:, top : top + block, left : left + block]
            score = cells.sum() + layer.bias[row] / len(corners) + offset
            total += torch.relu(1 / len(corners) - sign * score)  # the published margin
    return actual, weight * total / (objects * (1 + negatives))


@pytest.mark.parametrize("block", [1, 2])
def test_loss_grid_equals_a_naive_loop(kind, block):
    options = {"pred_kernel_size": 3} if kind == "GridRTMDetHead" else {}
    head = build(kind, grid={"weight": 0.7, "block_size": block, "negatives": 2}, **options)
    head.grid.offsets.data.normal_()
    for name, parameter in head.named_parameters():
        if name.startswith((head.classifier_name, "cls_convs")) and parameter.dim() == 4:
            parameter.data.normal_(std=0.1)  # so that the margin holds for some blocks alone
    actual, expected = naive_loss_grid(head, *batch(head), 0.7, block, 2)
    torch.testing.assert_close(actual, expected)
    tower = next(head.cls_convs.parameters())
    gradients = (torch.autograd.grad(each, tower, retain_graph=True) for each in (actual, expected))
    torch.testing.assert_close(*gradients)
