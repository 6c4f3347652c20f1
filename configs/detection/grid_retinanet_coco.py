"""RetinaNet with grid loss on any timm backbone, for a folder of COCO-format data."""

_base_ = "../_base_/retinanet.py"
metric = "coco/bbox_mAP"

model = dict(
    backbone=dict(
        _delete_=True,
        type="TimmBackbone",
        model_name="resnet18.a1_in1k",
        pretrained=True,
        strides=(8, 16, 32),  # as the anchors have them
    ),
    neck=dict(in_channels=None),  # read from the backbone
    bbox_head=dict(
        num_classes=None,  # counted in the data
        anchor_generator=dict(octave_base_scale=3, ratios=[0.5, 1.0, 2.0]),
    ),
    test_cfg=dict(nms=dict(iou_threshold=0.5), max_per_img=100),
)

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
            dict(type="RandomResize", scale=(320, 320), ratio_range=(0.7, 1.2), keep_ratio=True),
            dict(type="RandomCrop", crop_size=(256, 256), allow_negative_crop=True),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackDetInputs"),
        ],
    ),
)
test_dataloader = dict(
    batch_size=1,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="CocoFolderDataset",
        data_root=None,
        split="test",
        test_mode=True,
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="Resize", scale=(320, 320), keep_ratio=True),
            dict(type="PackDetInputs", meta_keys=(*_base_.meta_keys, "instances")),
        ],
    ),
)
test_evaluator = dict(type="CocoFolderMetric")
test_cfg = dict(type="OcclusionTestLoop", shares=[0.4])
train_cfg = dict(max_epochs=12)
