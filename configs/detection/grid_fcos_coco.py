"""The recipe of grid_retinanet_coco, with FCOS's head."""

_base_ = "./grid_retinanet_coco.py"

model = dict(
    type="FCOS",
    bbox_head=dict(
        _delete_=True,
        type="GridFCOSHead",
        grid=dict(),
        num_classes=None,
        in_channels=64,
        feat_channels=64,
        stacked_convs=2,
        norm_cfg=dict(type="GN", num_groups=8),
        strides=[8, 16, 32],
        regress_ranges=((-1, 32), (32, 64), (64, 1e8)),
        center_sampling=True,
        centerness_on_reg=True,
        norm_on_bbox=True,
        loss_bbox=dict(type="GIoULoss", loss_weight=2.0),
    ),
    train_cfg=None,
)
baseline = dict(model=dict(bbox_head=dict(type="FCOSHead")))
