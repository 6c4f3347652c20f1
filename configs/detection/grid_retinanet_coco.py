"""RetinaNet with grid loss on any timm backbone, for a COCO, Pascal VOC or YOLO folder."""

_base_ = "../_base_/grid_detector.py"

model = dict(
    type="RetinaNet",
    bbox_head=dict(
        type="GridRetinaHead",
        anchor_generator=dict(
            type="AnchorGenerator",
            octave_base_scale=None,  # from the training boxes, as the ratios are
            scales_per_octave=3,
            ratios=None,
            strides=[8, 16, 32],
        ),
        loss_cls=dict(type="FocalLoss", use_sigmoid=True),
        reg_decoded_bbox=True,
    ),
    train_cfg=dict(
        assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.4, min_pos_iou=0.1)
    ),
)
baseline = dict(model=dict(bbox_head=dict(type="RetinaHead")))
