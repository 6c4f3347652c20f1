import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torchvision

from ensemble_plugins.detection.host import mmcv_ops
from ensemble_plugins.detection.host.channels_last import ChannelsLastHook
from ensemble_plugins.detection.host.compiled_ops import guard_compiled_ops


def test_nms_drops_the_overlapping_box():
    from mmcv.ops import nms

    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]])
    assert nms(boxes, torch.tensor([0.5, 0.9, 0.1]), 0.5)[1].tolist() == [1, 2]


def same_value_and_gradient(ours, theirs, inputs):
    results = [
        (value := f(inputs), torch.autograd.grad(value.square().sum(), inputs))
        for f in (ours, theirs)
    ]
    assert value.any()
    torch.testing.assert_close(*results)


@pytest.mark.skipif(mmcv_ops.are_compiled(), reason="the compiled op has no kernel for a CPU")
def test_focal_loss_equals_mmdets_python_version():
    from mmcv.ops import sigmoid_focal_loss
    from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss

    labels = torch.tensor([0, 2, 3, 3])  # 3 is the background
    targets = torch.eye(4)[labels, :3]
    same_value_and_gradient(
        lambda x: sigmoid_focal_loss(x, labels, 2.0, 0.25, None, "none"),
        lambda x: py_sigmoid_focal_loss(x, targets, reduction="none"),
        torch.randn(4, 3, requires_grad=True),
    )


def test_roi_align_equals_torchvisions():
    from mmcv.ops import RoIAlign

    rois = torch.tensor([[0.0, 1, 2, 9, 12]])
    same_value_and_gradient(
        lambda x: RoIAlign(3, 0.5)(x, rois),
        lambda x: torchvision.ops.roi_align(x, rois, 3, 0.5, aligned=True),
        torch.randn(1, 2, 8, 8, requires_grad=True),
    )


@pytest.mark.parametrize("modulated", [False, True])
def test_a_deformable_convolution_equals_torchvisions(modulated):
    from mmcv.ops import deform_conv2d, modulated_deform_conv2d

    shapes = (2, 4, 7, 9), (2, 36, 4, 4), (6, 2, 3, 3), (2, 18, 4, 4), (6,)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes[: 3 + 2 * modulated]]
    steps = (2, 2), (1, 0), (1, 1)

    def ours(given):
        if modulated:
            return modulated_deform_conv2d(*given[:2], given[3], given[2], given[4], *steps, 2, 2)
        return deform_conv2d(*given, *steps, 2, 2)

    def theirs(given):
        mask, bias = given[3:] or (None, None)
        return torchvision.ops.deform_conv2d(*given[:3], bias, *steps, mask)

    same_value_and_gradient(ours, theirs, inputs)


def test_any_other_op_names_itself_and_the_fix():
    with pytest.raises(NotImplementedError, match="carafe_forward needs compiled mmcv"):
        mmcv_ops.StandIn("ext").carafe_forward()


def test_compiled_ops_are_left_alone(monkeypatch, tmp_path):
    import mmcv

    (tmp_path / "_ext.py").touch()
    monkeypatch.setattr(mmcv, "__path__", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "mmcv._ext")
    mmcv_ops.provide()
    assert "mmcv._ext" not in sys.modules
    monkeypatch.setitem(sys.modules, "mmcv._ext", imported := ModuleType("compiled"))
    mmcv_ops.provide()
    assert sys.modules["mmcv._ext"] is imported


def test_the_stand_ins_roi_align_has_a_gradient_in_bfloat16():
    settings = {"aligned_height": 3, "aligned_width": 3, "spatial_scale": 0.5}
    settings |= {"sampling_ratio": 0, "pool_mode": 1, "aligned": True}
    rois, gradient = torch.tensor([[0.0, 1, 2, 9, 12]]), torch.randn(1, 2, 3, 3)
    wide, narrow = torch.zeros(1, 2, 8, 8), torch.zeros(1, 2, 8, 8).bfloat16()
    for out in wide, narrow:
        given = gradient.to(out.dtype), rois.to(out.dtype), None, None, out
        mmcv_ops.StandIn("ext").roi_align_backward(*given, **settings)
    assert wide.any()
    torch.testing.assert_close(narrow.float(), wide, atol=0.02, rtol=0)


def test_a_guarded_roi_align_takes_channels_last_and_bfloat16():
    from mmcv.ops import RoIAlign

    layer, rois, seen = RoIAlign(3, 0.5), torch.tensor([[0.0, 1, 2, 9, 12]]), []
    guard_compiled_ops(layer)
    layer.register_forward_pre_hook(lambda _, given: seen.append(given[0].is_contiguous()))
    same_value_and_gradient(
        lambda x: layer(x.to(torch.bfloat16, memory_format=torch.channels_last), rois),
        lambda x: torchvision.ops.roi_align(x.bfloat16().float(), rois, 3, 0.5, aligned=True),
        torch.randn(1, 2, 8, 8, requires_grad=True),
    )
    assert seen == [True]


def test_a_guarded_focal_loss_is_never_given_bfloat16():
    from mmdet.models.losses import FocalLoss

    loss, logits, labels = FocalLoss(), torch.randn(4, 3).bfloat16(), torch.tensor([0, 2, 3, 3])
    expected = loss(logits.float(), labels)
    guard_compiled_ops(loss)
    torch.testing.assert_close(loss(logits, labels), expected, atol=0, rtol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_detector_with_compiled_layers_stays_channels_first(monkeypatch, compiled):
    from mmcv.ops import RoIAlign

    monkeypatch.setattr(mmcv_ops, "are_compiled", lambda: compiled)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), RoIAlign(3))
    ChannelsLastHook().before_run(SimpleNamespace(model=model))
    assert model[0].weight.is_contiguous() == compiled


@pytest.mark.parametrize("guarded", sorted({True, mmcv_ops.are_compiled()}))
def test_a_two_stage_detector_takes_a_step_in_bfloat16(guarded):
    from mmdet.registry import MODELS
    from mmdet.testing import demo_mm_inputs
    from mmdet.utils import register_all_modules
    from mmengine.hub import get_config

    register_all_modules()
    config = get_config("mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py").model
    config.backbone = {"type": "ResNet", "depth": 18, "base_channels": 4, "stem_channels": 4}
    config.neck.update(in_channels=[4, 8, 16, 32], out_channels=8)
    config.rpn_head.update(in_channels=8, feat_channels=8)
    config.roi_head.bbox_roi_extractor.out_channels = 8
    config.roi_head.bbox_head.update(in_channels=8, fc_out_channels=8)
    model = MODELS.build(config)
    if guarded:
        guard_compiled_ops(model)
    ChannelsLastHook().before_run(SimpleNamespace(model=model))
    batch = model.data_preprocessor(demo_mm_inputs(1, [[3, 64, 64]], num_items=[2]), True)
    with torch.autocast("cpu", torch.bfloat16):
        losses = model(**batch, mode="loss")
    losses["loss_cls"].backward()
    assert model.backbone.conv1.weight.grad.isfinite().all()
    assert model.backbone.conv1.weight.grad.any()


@pytest.mark.parametrize(
    ("method", "faded"), [("naive", []), ("linear", [0.6 / 3]), ("gaussian", [0.6 * 0.41111])]
)
def test_soft_nms_fades_the_overlapping_box(method, faded):
    from mmcv.ops import soft_nms

    boxes = torch.tensor([[0.0, 0, 10, 10], [2, 0, 12, 10], [20, 20, 30, 30]])  # an IoU of 2/3
    found, order = soft_nms(boxes, torch.tensor([0.6, 0.9, 0.4]), 0.5, 0.5, method=method)
    assert found[:, 4].tolist() == pytest.approx([0.9, 0.4, *faded], abs=1e-5)
    assert order.tolist() == [1, 2, 0][: len(found)]
    assert torch.equal(found[:, :4], boxes[order])


@pytest.mark.skipif(mmcv_ops.are_compiled(), reason="the compiled op has no kernel for a CPU")
def test_the_deformable_attention_that_a_gpu_calls_equals_the_plain_form():
    from mmcv.ops import multi_scale_deform_attn as attention

    shapes, starts = torch.tensor([[3, 2], [1, 2]]), torch.tensor([0, 6])
    sizes = (1, 8, 2, 4), (1, 5, 2, 2, 3, 2), (1, 5, 2, 2, 3)
    inputs = [torch.rand(size, requires_grad=True) for size in sizes]
    function = attention.MultiScaleDeformableAttnFunction
    same_value_and_gradient(
        lambda x: function.apply(x[0], shapes, starts, *x[1:], 64),
        lambda x: attention.multi_scale_deformable_attn_pytorch(x[0], shapes, *x[1:]),
        inputs,
    )
