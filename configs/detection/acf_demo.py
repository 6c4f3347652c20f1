"""The face detector on scikit-image's faces, pasted on its photographs. Needs no data."""

_base_ = "./published/acf_grid_fddb.py"
demo_data = True

model = dict(
    backbone=dict(widths=(8, 16), kernels=(5, 5)),
    refiner=dict(widths=(8, 8, 16), hidden=128, dropout=0.0),
    test_cfg=dict(min_face=30, scales_per_octave=3, max_per_img=3),
)
train_dataloader = dict(
    dataset=dict(
        steps=40,
        faces=16,
        negatives=16,
        crops=8,
        min_face=24,
        copies=1,
        blurred=0,
        random_negatives=500,
    )
)
train_cfg = dict(max_epochs=3)
custom_hooks = [
    dict(type="HardNegativeMiningHook", epochs=(1, 2), negatives=200, images=30, min_face=30),
    dict(type="ACFInspectionHook", images=2),
]
test_cfg = dict(_delete_=True, type="TestLoop")
optim_wrapper = dict(optimizer=dict(lr=5e-3))
baseline = dict(_delete_=True, model=dict(grid=dict(weight=0.0)))
rivals = None
