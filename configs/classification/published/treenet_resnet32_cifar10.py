"""ResNet-32 with two branches after its second stage, on CIFAR-10. Meant for a GPU."""

_base_ = "../../_base_/classification.py"

model = dict(name="cifar_resnet32", ensemble=dict(members=2, branch_after="stages.2"))
train_dataloader = dict(batch_size=128, num_workers=8, dataset=dict(augment="shift", cache=False))
train_cfg = dict(max_epochs=200)
optim_wrapper = dict(optimizer=dict(lr=0.1, weight_decay=5e-4))
