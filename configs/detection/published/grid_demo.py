"""Grid loss on scikit-image's faces, pasted on its photographs. Needs no data."""

_base_ = "./grid_retinanet_fddb.py"
demo_data = True
rivals = None

model = dict(
    backbone=dict(
        base_channels=8, stem_channels=8, frozen_stages=-1, norm_eval=False, init_cfg=None
    ),
    neck=dict(in_channels=[16, 32], out_channels=32),
    bbox_head=dict(in_channels=32, feat_channels=32, stacked_convs=1, grid=dict(_delete_=True)),
)
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations"),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackDetInputs"),
        ]
    )
)
_base_.test_dataloader.dataset.pipeline[1].scale = (96, 96)

train_cfg = dict(max_epochs=5)
optim_wrapper = dict(optimizer=dict(lr=3e-3), paramwise_cfg=None)
