"""The two-branch ResNet-32 at twice the width, on CIFAR-100. Meant for a GPU."""

_base_ = "./treenet_resnet32_cifar10.py"

model = dict(model_kwargs=dict(width=2))
