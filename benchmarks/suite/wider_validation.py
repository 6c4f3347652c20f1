"""ensemble_atss on MobileNetV4, scored on a quarter of the aquarium's 511 training photos.

The set's own 63 validation photos are too few to choose by.
"""

_base_ = "../../configs/detection/ensemble_atss.py"
model = dict(
    backbone=dict(model_name="mobilenetv4_conv_small.e2400_r224_in1k"),
    test_cfg=dict(score_thr=0.02),
)
train_dataloader = dict(dataset=dict(indices=[n for n in range(511) if n % 4]))
test_dataloader = dict(dataset=dict(split="trainval", indices=list(range(0, 511, 4))))

_mosaic = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="Resize", scale=(512, 512), keep_ratio=True),
    dict(type="CachedMosaic", img_scale=(512, 512), center_ratio_range=(0.75, 1.25)),
    dict(type="RandomResize", scale=(1024, 1024), ratio_range=(0.6, 1.4), keep_ratio=True),
    dict(type="RandomCrop", crop_size=(416, 416), allow_negative_crop=True),
    dict(type="YOLOXHSVRandomAug"),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
rivals = dict(mosaic=dict(train_dataloader=dict(dataset=dict(pipeline=_mosaic))))
