"""The recipe of grid_retinanet_coco, with only those settings of its head that every head takes."""

_base_ = "../detection/grid_retinanet_coco.py"

_sizes = dict(num_classes=None, in_channels=64, feat_channels=64, stacked_convs=2)
_box_loss = dict(type="GIoULoss", loss_weight=2.0)
model = dict(bbox_head=dict(_delete_=True, grid=dict(), loss_bbox=_box_loss, **_sizes))
del _sizes, _box_loss
