"""The default recipe on scikit-image's faces, pasted on its photographs. Downloads nothing."""

_base_ = "./gfl.py"
demo_data = True

model = dict(backbone=dict(model_name="test_resnet", pretrained=False, frozen_stride=0))
metric = "tpr@0.1fppi"
train_dataloader = dict(batch_size=8, dataset=dict(type="FDDBDataset"))
test_dataloader = dict(dataset=dict(type="FDDBDataset"))
_base_.test_dataloader.dataset.pipeline[1].scale = (128, 128)
_base_.test_dataloader.dataset.pipeline[2].meta_keys = (*_base_.meta_keys, "ellipses")
test_evaluator = dict(type="FDDBMetric")
train_cfg = dict(max_epochs=5)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=1))))  # untrained
baseline = dict(optim_wrapper=dict(optimizer=dict(lr=3e-3)))
