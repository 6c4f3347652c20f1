"""Three branches that teach one another, on 300 of scikit-learn's digits. Needs no data."""

_base_ = "../ablations/split_head_demo.py"
amp = False  # no faster for so small a network

model = dict(
    label_smoothing=0.1,
    ensemble=dict(members=3, branch_after="early", objective="distillation", diversity="none"),
)
train_cfg = dict(max_epochs=36)
optim_wrapper = dict(optimizer=dict(lr=0.1))
baseline = dict(train_cfg=dict(max_epochs=72))  # which takes as long
