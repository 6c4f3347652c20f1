"""The two-branch ResNet-32 on SVHN. Meant for a GPU."""

_base_ = "./treenet_resnet32_cifar10.py"

train_dataloader = dict(dataset=dict(augment="none"))  # a mirrored digit is no digit
train_cfg = dict(max_epochs=40)
