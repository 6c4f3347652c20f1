"""The default recipe on DINOv2's small ViT."""

_base_ = "./ensemble_resnet18.py"

model = dict(name="vit_small_patch14_dinov2.lvd142m")
