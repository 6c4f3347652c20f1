"""Boosted members at three depths of a shortened ResNet-18, or of any --model."""

_base_ = "./ablations/averaged_resnet18.py"

merge = None
calibrate = True
# On labelled images alone, teachers earn an embedding nothing.
teaching = dict(for_unlabelled=["convnext_tiny.fb_in22k", "vit_small_patch14_dinov2.lvd142m"])
optim_wrapper = dict(
    optimizer=dict(lr="auto"), paramwise_cfg=dict(custom_keys=dict(teacher_loss=dict(lr_mult=3)))
)
auto_lr = dict(most=3e-4, new_layers=3e-4)
train_cfg = dict(max_epochs="auto")
auto_epochs = dict(passes=6, min_steps=200, max_steps=20_000)
rivals = dict(_delete_=True, untrained=dict(train_cfg=dict(max_epochs=0), ema=None))
