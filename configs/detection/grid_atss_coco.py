"""The recipe of grid_retinanet_coco, with ATSS's head."""

_base_ = "../_base_/grid_detector.py"

model = dict(
    type="ATSS",
    bbox_head=dict(
        type="GridATSSHead",
        anchor_generator=dict(type="AnchorGenerator", scales=[4], ratios=[1], strides=[8, 16, 32]),
        bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[0.1, 0.1, 0.2, 0.2]),
        loss_cls=dict(type="FocalLoss", use_sigmoid=True),
    ),
    train_cfg=dict(assigner=dict(type="ATSSAssigner", topk=9)),
)
baseline = dict(model=dict(bbox_head=dict(type="ATSSHead")))
