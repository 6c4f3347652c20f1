"""BIER at three depths on a pretrained ResNet-50."""

_base_ = "./bier_resnet18.py"

model = dict(name="resnet50.a1_in1k")
