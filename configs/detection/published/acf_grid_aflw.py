"""The published face detector: 15 pose templates, trained on AFLW and tested on FDDB."""

_base_ = "./acf_grid_fddb.py"

rolls = (0, -35, 35)
model = dict(
    # The Big network has widths=(64, 256, 512, 512) and kernels=(3, 3, 3, 3).
    backbone=dict(widths=(64, 128), kernels=(5, 5)),
    grid=dict(block_size=2),
    bbox_head=dict(yaws=5, rolls=rolls),
    test_cfg=dict(scales_per_octave=8),
)
train_dataloader = dict(
    dataset=dict(
        source=dict(type="AFLWDataset"),
        source_root="data/aflw",  # --data is FDDB
        backgrounds="data/no_people",
        rolls=rolls,
        copies=1,
        blurred=0,
        steps=5000,
    )
)
rivals = None
