"""Boosted members at three depths of a shortened ResNet-18, trained three times and averaged."""

_base_ = "../bier_resnet18.py"

merge = dict(members=3, length=0.5, variations=[dict(ema=None)])
calibrate = False
train_cfg = dict(max_epochs=4)
optim_wrapper = dict(optimizer=dict(lr=3e-4))
rivals = dict(longer=dict(merge=dict(members=1, length=2.0)))  # as long as all the members take
