"""Fine-tunes a pretrained ResNet-18 on a folder per class."""

_base_ = "../_base_/classification.py"

model = dict(name="resnet18.a1_in1k", pretrained=True)
train_dataloader = dict(batch_size=32, dataset=dict(size=224, augment="flip", cache=False))
test_dataloader = dict(batch_size=16, dataset=dict(size=224))

train_cfg = dict(max_epochs=5)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=5e-3, weight_decay=0.05, fused=True),
    paramwise_cfg=dict(custom_keys={"network.fc": dict(lr_mult=2)}),
)
