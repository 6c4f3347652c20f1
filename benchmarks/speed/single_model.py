"""The single model that feeding.py trains beside timm's train.py, with the same recipe."""

_base_ = "../../configs/_base_/classification.py"

model = dict(name="resnet18", ensemble=None, label_smoothing=0.1, mixup=0.2, mix_probability=0.5)
ema = True
train_dataloader = dict(
    batch_size=32, dataset=dict(cache=False, augment=dict(scale=(0.4, 1.0), color_jitter=None))
)
test_dataloader = dict(batch_size=32)
optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=1e-3, fused=True))
param_scheduler = [dict(type="CosineAnnealingLR", by_epoch=True, convert_to_iter_based=True)]
