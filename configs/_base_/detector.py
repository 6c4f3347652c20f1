"""A light detector on any timm backbone, for a COCO, Pascal VOC or YOLO folder. It lacks a head."""

_base_ = "./runtime.py"
custom_imports = dict(imports=["ensemble_plugins.detection"])
default_scope = "mmdet"
job = "detection"
metric = "coco/bbox_mAP"

# Each None is filled in from the training data, or in a test from the checkpoint.
model = dict(
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=32,
        batch_augments=None,
    ),
    backbone=dict(
        type="TimmBackbone",
        model_name="resnet18.tv_in1k",
        pretrained=True,
        strides=(8, 16, 32),  # as the head has them
        frozen_stride=4,
    ),
    neck=dict(
        type="FPN", in_channels=None, out_channels=64, num_outs=3, add_extra_convs="on_output"
    ),
    bbox_head=dict(
        num_classes=None,
        in_channels=64,
        feat_channels=64,
        stacked_convs=2,
        norm_cfg=dict(type="GN", num_groups=8),
        loss_bbox=dict(type="GIoULoss", loss_weight=2.0),
    ),
    train_cfg=dict(allowed_border=-1, pos_weight=-1),
    test_cfg=dict(
        nms_pre=None,
        min_bbox_size=0,
        score_thr=0.05,
        nms=dict(type="nms", iou_threshold=0.5),
        max_per_img=None,
    ),
)
baseline = dict(teachers="_delete_", unlabelled="_delete_")
tune = dict(optim_wrapper=dict(optimizer=dict(lr=4)))

meta_keys = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")
train_dataloader = dict(
    batch_size=4,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(
        type="CocoFolderDataset",
        data_root=None,
        split="trainval",
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations"),
            dict(type="RandomResize", scale=None, ratio_range=(0.7, 1.2), keep_ratio=True),
            dict(type="RandomCrop", crop_size=None, allow_negative_crop=True),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackDetInputs"),
        ],
    ),
)
test_dataloader = dict(
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="CocoFolderDataset",
        data_root=None,
        split="test",
        test_mode=True,
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="Resize", scale=None, keep_ratio=True),
            dict(type="PackDetInputs", meta_keys=(*meta_keys, "instances")),
        ],
    ),
)
test_evaluator = dict(type="CocoFolderMetric")
test_cfg = dict(type="OcclusionTestLoop", shares=[0.4])

ema = True
custom_hooks = [dict(type="ChannelsLastHook")]
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=None)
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
