"""The default for your own boxes: GFL on EfficientNet-B0 or any --model, trained with Muon."""

_base_ = "../_base_/atss.py"

model = dict(
    type="GFL",  # ATSS, with a distribution over each side of a box, which places it better
    backbone=dict(model_name="efficientnet_b0.ra_in1k"),
    bbox_head=dict(
        type="GFLHead",
        bbox_coder=dict(_delete_=True, type="DistancePointBBoxCoder"),
        loss_cls=dict(type="QualityFocalLoss"),
    ),
)
from_data = dict(epochs=56)
# A schedule this long overfits without these two and the weight decay.
_base_.train_dataloader.dataset.pipeline[2].ratio_range = (0.6, 1.4)
_base_.train_dataloader.dataset.pipeline.insert(4, dict(type="YOLOXHSVRandomAug"))
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="ConvMuon", lr=2e-3, weight_decay=0.2),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.25))),
)
# AdamW at its own best rates, for about the same time.
baseline = dict(_delete_=True, optim_wrapper=_base_.optim_wrapper, from_data=dict(epochs=63))
