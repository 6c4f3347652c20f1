"""A light ATSS on any timm backbone, at the rates that suit AdamW."""

_base_ = "./detector.py"

model = dict(
    type="ATSS",
    backbone=dict(norm_eval=False),  # with its batch norm frozen, a backbone needs a lower rate
    # A backbone's maps differ in scale, and without a norm the largest drowns the others.
    neck=dict(norm_cfg=dict(type="GN", num_groups=8)),
    bbox_head=dict(
        type="ATSSHead",
        # The smallest anchor is 24 px, the size that the input's scale gives to the smallest class.
        anchor_generator=dict(type="AnchorGenerator", scales=[3], ratios=[1], strides=[8, 16, 32]),
        bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[0.1, 0.1, 0.2, 0.2]),
        loss_cls=dict(type="FocalLoss", use_sigmoid=True),
    ),
    train_cfg=dict(assigner=dict(type="ATSSAssigner", topk=9)),
)
optim_wrapper = dict(
    optimizer=dict(lr=5e-4), paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.8)))
)
