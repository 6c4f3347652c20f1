"""The recipe of grid_retinanet_coco, with RTMDet's head, which learns small objects slowly."""

_base_ = "../_base_/grid_detector.py"

model = dict(
    type="RTMDet",
    bbox_head=dict(
        type="GridRTMDetHead",
        grid=dict(loss="head"),  # the hinge works against the head's soft labels
        exp_on_reg=True,  # or the first boxes have no size, and so the soft labels are 0
        norm_cfg=dict(_delete_=True, type="BN"),
        act_cfg=dict(type="SiLU", inplace=True),
        with_objectness=False,
        anchor_generator=dict(type="MlvlPointGenerator", offset=0, strides=[8, 16, 32]),
        bbox_coder=dict(type="DistancePointBBoxCoder"),
        loss_cls=dict(type="QualityFocalLoss", use_sigmoid=True),
    ),
    train_cfg=dict(assigner=dict(type="DynamicSoftLabelAssigner", topk=13)),
)
baseline = dict(model=dict(bbox_head=dict(type="RTMDetSepBNHead")))
from_data = dict(epochs=48)
optim_wrapper = dict(paramwise_cfg=dict(bypass_duplicate=True))  # the levels share their kernels
