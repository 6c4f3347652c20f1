"""The default: many members, drawn anew at each step, on ResNet-18 or any --model."""

_base_ = "../_base_/fine_tuning.py"

# After a linear probe, mixup helps neither arm.
model = dict(ensemble=dict(members="auto"), mixup=0.0)
linear_probe = True
# On labelled images alone, teachers add little and can cost much. Both are Apache-2.0.
teaching = dict(for_unlabelled=["convnext_tiny.fb_in22k", "vit_small_patch14_dinov2.lvd142m"])
train_cfg = dict(max_epochs="auto")
optim_wrapper = dict(
    optimizer=dict(lr="auto"),
    paramwise_cfg=dict(custom_keys={"network.ensemble.projections": dict(lr_mult=2)}),
)
# Dropout is the single model's nearest thing to members, so it gets the best of three.
baseline = dict(choose=dict(model=dict(dropout=[0.0, 0.6, 0.9])))
