"""The published CIFAR-10 Quick schedule: 100 epochs without augmentation. Meant for a GPU."""

_base_ = "../../_base_/classification.py"

model = dict(name="cifar_quick")
train_dataloader = dict(dataset=dict(split="train"))  # a tenth is kept for validation
train_cfg = dict(max_epochs=100)
optim_wrapper = dict(optimizer=dict(lr=0.01, nesterov=False))
param_scheduler = [dict(type="MultiStepLR", milestones=[50, 90], gamma=0.1)]
