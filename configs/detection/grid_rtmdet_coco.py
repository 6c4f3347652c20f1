"""The recipe of grid_retinanet_coco, with RTMDet's head."""

_base_ = "./grid_retinanet_coco.py"

model = dict(
    type="RTMDet",
    bbox_head=dict(
        _delete_=True,
        type="GridRTMDetHead",
        grid=dict(),
        num_classes=None,
        in_channels=64,
        feat_channels=64,
        stacked_convs=2,
        norm_cfg=dict(type="BN"),
        act_cfg=dict(type="SiLU", inplace=True),
        with_objectness=False,
        anchor_generator=dict(type="MlvlPointGenerator", offset=0, strides=[8, 16, 32]),
        bbox_coder=dict(type="DistancePointBBoxCoder"),
        loss_cls=dict(type="QualityFocalLoss", use_sigmoid=True),
        loss_bbox=dict(type="GIoULoss", loss_weight=2.0),
    ),
    train_cfg=dict(assigner=dict(_delete_=True, type="DynamicSoftLabelAssigner", topk=13)),
)
baseline = dict(model=dict(bbox_head=dict(type="RTMDetSepBNHead")))
optim_wrapper = dict(paramwise_cfg=dict(bypass_duplicate=True))  # the levels share their kernels
