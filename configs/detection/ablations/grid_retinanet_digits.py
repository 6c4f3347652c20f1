"""Ten classes that are not faces: the scenes that benchmarks/digit_scenes.py writes."""

_base_ = "../grid_retinanet_coco.py"

model = dict(
    backbone=dict(out_indices=(2, 3), strides=(8, 16)),
    neck=dict(num_outs=2),
    bbox_head=dict(anchor_generator=dict(octave_base_scale=3, ratios=[1.0], strides=[8, 16])),
    test_cfg=dict(max_per_img=20),
)
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations"),
            dict(type="PackDetInputs"),
        ]
    )
)
_base_.test_dataloader.dataset.pipeline[1].scale = (128, 128)
test_cfg = dict(type="OcclusionTestLoop", shares=[0.2, 0.4])
train_cfg = dict(max_epochs=5)
