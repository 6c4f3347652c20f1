"""RetinaNet with grid loss on WIDER FACE, from its official files. Needs a GPU."""

_base_ = "../_base_/retinanet.py"
metric = "average_precision"

model = dict(
    backbone=dict(num_stages=4, strides=(1, 2, 2, 2), dilations=(1,) * 4, out_indices=(0, 1, 2, 3)),
    neck=dict(in_channels=[64, 128, 256, 512], num_outs=6),
    bbox_head=dict(anchor_generator=dict(ratios=[1.25], strides=[4, 8, 16, 32, 64, 128])),
    test_cfg=dict(nms_pre=3000, score_thr=0.02, nms=dict(iou_threshold=0.4), max_per_img=1000),
)

train_dataloader = dict(
    batch_size=8,
    num_workers=4,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(
        type="WIDERFaceTextDataset",
        data_root=None,
        split="trainval",
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations"),
            dict(type="RandomResize", scale=(2048, 1024), ratio_range=(0.4, 1.5), keep_ratio=True),
            dict(type="RandomCrop", crop_size=(640, 640), allow_negative_crop=True),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackDetInputs"),
        ],
    ),
)
test_dataloader = dict(
    batch_size=1,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="WIDERFaceTextDataset",
        data_root=None,
        split="test",
        test_mode=True,
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="Resize", scale=(2048, 1024), keep_ratio=True),
            dict(type="PackDetInputs", meta_keys=(*_base_.meta_keys, "instances")),
        ],
    ),
)
test_evaluator = dict(type="WIDERFaceMetric")
test_cfg = dict(type="OcclusionTestLoop", shares=[])  # recall by occlusion level
train_cfg = dict(max_epochs=36)
