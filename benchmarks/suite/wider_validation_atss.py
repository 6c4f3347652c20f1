"""The same with ATSS's head, and a seventh fewer epochs."""

_base_ = "./wider_validation.py"
model = dict(
    type="ATSS",
    bbox_head=dict(
        type="ATSSHead",
        bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[0.1, 0.1, 0.2, 0.2]),
        loss_cls=dict(type="FocalLoss"),
    ),
)
from_data = dict(epochs=48)
