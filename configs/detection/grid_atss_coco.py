"""The recipe of grid_retinanet_coco, with ATSS's head."""

_base_ = "./grid_retinanet_coco.py"

model = dict(
    type="ATSS",
    bbox_head=dict(
        _delete_=True,
        type="GridATSSHead",
        grid=dict(),
        num_classes=None,
        in_channels=64,
        feat_channels=64,
        stacked_convs=2,
        norm_cfg=dict(type="GN", num_groups=8),
        anchor_generator=dict(type="AnchorGenerator", scales=[4], ratios=[1], strides=[8, 16, 32]),
        bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[0.1, 0.1, 0.2, 0.2]),
        loss_cls=dict(type="FocalLoss", use_sigmoid=True),
        loss_bbox=dict(type="GIoULoss", loss_weight=2.0),
    ),
    train_cfg=dict(assigner=dict(_delete_=True, type="ATSSAssigner", topk=9)),
)
baseline = dict(model=dict(bbox_head=dict(type="ATSSHead")))
