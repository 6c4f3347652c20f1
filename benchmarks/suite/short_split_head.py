"""The default of version 0.1: a split head, 5 epochs, and no augmentation but a flip."""

_base_ = "../../configs/_base_/classification.py"

model = dict(name="resnet18.a1_in1k", pretrained=True)
train_dataloader = dict(batch_size=32, dataset=dict(size=224, augment="flip", cache=False))
test_dataloader = dict(batch_size=16, dataset=dict(size=224))

train_cfg = dict(max_epochs=5)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=5e-3, weight_decay=0.05, fused=True),
    paramwise_cfg=dict(custom_keys={"network.fc": dict(lr_mult=2)}),
)
calibrate = True
