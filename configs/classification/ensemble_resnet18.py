"""The default: a split head that learns from teachers, on ResNet-18 or any --model."""

_base_ = "../_base_/fine_tuning.py"

teachers = ["convnext_tiny.fb_in22k", "vit_small_patch14_dinov2.lvd142m"]  # both Apache-2.0
model = dict(ensemble=dict(members=4), mixup=0.0)  # after a linear probe, mixup helps neither arm
linear_probe = True
train_cfg = dict(max_epochs="auto")
optim_wrapper = dict(
    optimizer=dict(lr="auto"),
    paramwise_cfg=dict(custom_keys={"network.ensemble.projections": dict(lr_mult=2)}),
)
tune = dict(model=dict(ensemble=dict(diversity_weight=(0.03, 3))))
