"""The RetinaNet for FDDB with pasted occluders, and rivals that erase in their place."""

_base_ = "../../configs/detection/published/grid_retinanet_fddb.py"

model = dict(data_preprocessor=dict(batch_augments=[dict(type="BatchOccluders", fill="photo")]))
rivals = dict(
    erasing=dict(model=dict(data_preprocessor=dict(batch_augments=None))),
    grid_and_erasing=dict(model=dict(data_preprocessor=dict(batch_augments=None))),
)
