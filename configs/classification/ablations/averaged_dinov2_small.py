"""Fine-tunes timm's DINOv2-small, lets three runs part from it, and averages them."""

_base_ = "../../_base_/fine_tuning.py"

model = dict(name="vit_small_patch14_dinov2.lvd142m", ensemble=None)  # a split head did not help
merge = dict(members=3, start=0.55, length=0.15)
optim_wrapper = dict(
    optimizer=dict(lr=2e-5), paramwise_cfg=dict(custom_keys={"network.fc": dict(lr_mult=50)})
)
