"""A light RetinaNet with grid loss, and its schedule."""

_base_ = "./runtime.py"
custom_imports = dict(imports=["ensemble_plugins.detection"])
default_scope = "mmdet"
job = "detection"

model = dict(
    type="RetinaNet",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=32,
        batch_augments=[dict(type="BatchOccluders", fill="noise", decoys=0)],  # random erasing
    ),
    backbone=dict(
        type="ResNet",
        depth=18,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(1, 2),
        frozen_stages=1,
        norm_eval=True,
        init_cfg=dict(type="Pretrained", checkpoint="timm://resnet18.tv_in1k"),
    ),
    neck=dict(
        type="FPN",
        in_channels=[128, 256],
        out_channels=64,
        num_outs=3,
        add_extra_convs="on_output",
    ),
    bbox_head=dict(
        type="GridRetinaHead",
        grid=dict(),
        num_classes=1,
        in_channels=64,
        feat_channels=64,
        stacked_convs=2,
        norm_cfg=dict(type="GN", num_groups=8),
        anchor_generator=dict(
            type="AnchorGenerator",
            octave_base_scale=2.5,
            scales_per_octave=3,
            ratios=[1.45],
            strides=[8, 16, 32],
        ),
        loss_cls=dict(type="FocalLoss", use_sigmoid=True),
        loss_bbox=dict(type="GIoULoss", loss_weight=2.0),
        reg_decoded_bbox=True,
    ),
    train_cfg=dict(
        assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.4, min_pos_iou=0.1),
        allowed_border=-1,
        pos_weight=-1,
    ),
    test_cfg=dict(
        nms_pre=500,
        min_bbox_size=0,
        score_thr=0.05,
        nms=dict(type="nms", iou_threshold=0.3),
        max_per_img=50,
    ),
)
baseline = dict(
    model=dict(bbox_head=dict(type="RetinaHead", grid="_delete_")),
    teachers="_delete_",
    unlabelled="_delete_",
)
tune = dict(
    optim_wrapper=dict(optimizer=dict(lr=4)),
    model=dict(bbox_head=dict(grid=dict(weight=(0.05, 2)))),
)

meta_keys = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")

ema = True
custom_hooks = [dict(type="ChannelsLastHook")]
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=3)
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.01, fused=True),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.3))),
    clip_grad=dict(max_norm=10),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.02, by_epoch=False, end=50),
    dict(type="CosineAnnealingLR", convert_to_iter_based=True, by_epoch=True),
]
