"""The default for your own boxes: ATSS on EfficientNet-B0 or any --model, trained with Muon."""

_base_ = "../_base_/atss.py"

model = dict(backbone=dict(model_name="efficientnet_b0.ra_in1k"))
from_data = dict(epochs=48)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="ConvMuon", lr=2e-3, weight_decay=0.01),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.25))),
)
# AdamW at its own best rates, for about the same time.
baseline = dict(_delete_=True, optim_wrapper=_base_.optim_wrapper, from_data=dict(epochs=54))
