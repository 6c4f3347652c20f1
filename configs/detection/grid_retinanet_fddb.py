"""A light RetinaNet with grid loss, on FDDB: folds 1-8 train, 9-10 test."""

_base_ = "../_base_/retinanet.py"
metric = "tpr@0.1fppi"

model = dict(bbox_head=dict(grid=dict(weight=1.0, block_size=1, deep_supervision=True)))
train_cfg = dict(max_epochs=4)

train_dataloader = dict(
    batch_size=8,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(
        type="FDDBDataset",
        data_root=None,
        split="trainval",
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations"),
            dict(type="RandomResize", scale=(288, 288), ratio_range=(0.7, 1.1), keep_ratio=True),
            dict(type="RandomCrop", crop_size=(224, 224), allow_negative_crop=True),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackDetInputs"),
        ],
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
            dict(type="Resize", scale=(320, 320), keep_ratio=True),
            dict(type="PackDetInputs", meta_keys=(*_base_.meta_keys, "ellipses")),
        ],
    ),
)
test_evaluator = dict(type="FDDBMetric")
test_cfg = dict(type="OcclusionTestLoop", shares=[0.4])

_steps = train_dataloader["dataset"]["pipeline"]
_erased = dict(dataset=dict(pipeline=[*_steps[:2], dict(type="RandomObjectErasing"), *_steps[2:]]))
rivals = dict(
    erasing=dict(train_dataloader=_erased),
    grid_and_erasing=dict(
        train_dataloader=_erased,
        model=dict(bbox_head=dict(type="GridRetinaHead", grid=model["bbox_head"]["grid"])),
    ),
)
del _steps, _erased
