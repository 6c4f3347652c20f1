"""That detector with random erasing, and with the settings of grid loss for its head."""

_base_ = "./detector.py"

model = dict(
    data_preprocessor=dict(batch_augments=[dict(type="BatchOccluders", fill="noise", decoys=0)]),
    bbox_head=dict(grid=dict()),
)
baseline = dict(model=dict(bbox_head=dict(grid="_delete_")))
tune = dict(model=dict(bbox_head=dict(grid=dict(weight=(0.05, 2)))))
