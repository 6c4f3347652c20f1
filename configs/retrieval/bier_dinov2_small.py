"""BIER at three depths on DINOv2's small ViT."""

_base_ = "./bier_resnet18.py"

model = dict(name="vit_small_patch14_dinov2.lvd142m", pooling="stock")
