"""The face detector on aggregate channel features, with grid loss: FDDB folds 1-8 train."""

_base_ = "../../_base_/runtime.py"
custom_imports = dict(imports=["ensemble_plugins.detection"])
default_scope = "mmdet"
job = "detection"
metric = "tpr@0.1fppi"

model = dict(
    type="ACFDetector",
    backbone=dict(type="ACFNet", widths=(32, 32), kernels=(3, 3), dropout=0.1),
    bbox_head=dict(type="PoseTemplates", yaws=1, rolls=(0,)),
    grid=dict(weight=1.0, block_size=4, loss="hinge", deep_supervision=0.0),
    refiner=dict(type="FaceRefiner", shape="ellipse", loss="iou"),
    test_cfg=dict(min_face=42, scales_per_octave=4, exact_every=2, score_thr=0.45),
)

train_dataloader = dict(
    batch_size=1,  # an item of FaceWindows is a whole batch
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="FaceWindows",
        source=dict(type="FDDBDataset", pipeline=[dict(type="LoadImageFromFile")]),
        data_root=None,
        split="trainval",
        steps=250,
        faces=32,
        negatives=64,
        crops=8,
        blurred=1,
    ),
)
test_dataloader = dict(
    batch_size=1,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="FDDBDataset",
        data_root=None,
        split="test",
        test_mode=True,
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="PackDetInputs", meta_keys=("img_id", "img_path", "ori_shape", "ellipses")),
        ],
    ),
)
test_evaluator = [
    dict(type="FDDBRegionMetric", region="ellipses"),
    dict(type="FDDBRegionMetric", region="bboxes", prefix="boxes"),
    dict(type="FDDBRegionMetric", region="window_bboxes", prefix="unrefined"),
]

test_cfg = dict(type="OcclusionTestLoop", shares=[0.4])

train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=7)
custom_hooks = [
    dict(type="HardNegativeMiningHook", epochs=(1, 2, 4), images=500),
    dict(type="ACFInspectionHook"),
]
optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=4e-3, weight_decay=0.05, fused=True),
    paramwise_cfg=dict(custom_keys=dict(bbox_head=dict(lr_mult=0.125), grid=dict(lr_mult=0.125))),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.02, by_epoch=False, end=50),
    dict(type="CosineAnnealingLR", convert_to_iter_based=True, by_epoch=True),
]

baseline = dict(
    model=dict(grid=dict(weight=0.0)),
    optim_wrapper=dict(  # its own best settings
        optimizer=dict(lr=3e-3, weight_decay=0.005),
        paramwise_cfg=dict(custom_keys=dict(bbox_head=dict(lr_mult=0.33), grid=dict(lr_mult=0.33))),
    ),
)
tune = dict(
    optim_wrapper=dict(optimizer=dict(lr=3, weight_decay=10)), model=dict(grid=dict(weight=4))
)
erased = dict(dataset=dict(erasing=0.5))
rivals = dict(
    erasing=dict(train_dataloader=erased),
    grid_and_erasing=dict(
        train_dataloader=erased, model=dict(grid=model["grid"]), optim_wrapper=optim_wrapper
    ),
)
