import sys
from types import ModuleType

import pytest
import torch
import torchvision

from ensemble_plugins.detection.host import mmcv_ops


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


def test_any_other_op_names_itself_and_the_fix():
    with pytest.raises(NotImplementedError, match="deform_conv_forward needs compiled mmcv"):
        mmcv_ops.StandIn("ext").deform_conv_forward()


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
