"""The recipe of ensemble_resnet18, on timm's DINOv2-small at a rate that suits a ViT."""

_base_ = "./ensemble_resnet18.py"

model = dict(name="vit_small_patch14_dinov2.lvd142m")
optim_wrapper = dict(
    optimizer=dict(lr=2e-5), paramwise_cfg=dict(custom_keys={"network.fc": dict(lr_mult=50)})
)
