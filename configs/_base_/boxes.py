"""The loaders of the RetinaNet configs, each of which sets its own data set and sizes."""

train_dataloader = dict(
    batch_size=8,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(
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
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        data_root=None,
        split="test",
        test_mode=True,
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="Resize", scale=(320, 320), keep_ratio=True),
            dict(type="PackDetInputs"),
        ],
    ),
)
